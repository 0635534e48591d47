#version 450
// projection.comp for up to a fragment's height of rows, on cooperative matrices, which are square.
// A workgroup computes ACROSS fragments of columns. Its subgroups take turns along K and never wait
// for each other. In a step, an invocation loads 32 weights of a column in whole chunks, and hands them
// to its subgroup eight at a time.
#include "lib/cooperative.glsl"
#include "projection/operands.glsl"

layout(constant_id = 2) const uint ACROSS = 1;

#define Partial float
Partial combine(Partial a, Partial b) { return a + b; }

#include "lib/team.glsl"  // a team for each row

// An octet is eight halves. A piece is a fragment's depth of them, in each line: a row or a column.
const uint OCTETS = FRAGMENT_K / 8, PIECES = 4, SUBGROUP_COUNT = GROUP_SIZE / SUBGROUP_SIZE;
const uint STEP = PIECES * FRAGMENT_K, LOADS = 32 / CHUNK;
// With half a fragment of rows, its lower half holds the next piece.
const uint STACKED = FRAGMENT_M / ROWS;
// In octets. A subgroup's area has the lines of the rows and then of the columns, and at last its sums.
const uint PITCH = OCTETS | 1, LINES = FRAGMENT_M * PITCH, QUADS = FRAGMENT_N / 4, SUMS = FRAGMENT_M * QUADS;
const uint AREA = (1 + ACROSS) * LINES > ACROSS * SUMS ? (1 + ACROSS) * LINES : ACROSS * SUMS;

shared uvec4 areas[SUBGROUP_COUNT * AREA];
shared vec2 statistics[ROWS];

uint area, line, octet, first_column;
float mean, inverse_deviation;  // of the row that this invocation fetches
uvec4 chunks[ACROSS * LOADS], values[PIECES / STACKED];
uvec2 groups[ACROSS * LOADS];
Sums sums[ACROSS];

// Where along K this invocation's octet of a piece lies, so that neighbours load neighbouring chunks.
uint depth_of(uint first, uint piece) { return first + (piece * 8 / CHUNK * OCTETS + octet) * CHUNK + piece * 8 % CHUNK; }

void fetch_weights(uint first) {
    [[unroll]] for (uint i = 0; i < ACROSS * LOADS; i++) {
        uint column = min(first_column + i / LOADS * FRAGMENT_N + line, p.n - 1);
        uint chunk = min(first / CHUNK + i % LOADS * OCTETS + octet, p.k / CHUNK - 1);
        chunks[i] = load_chunk(column, chunk);
        groups[i] = load_group(column, chunk);
    }
}

// The mean of the team's row less `centre`, or of the squares of that.
float row_mean(float centre, bool squared) {
    uint row = min(invocation_index() / TEAM_SIZE, p.rows - 1) * PARTS + (MODE == NORMALIZED ? 1 : 0);
    float total = 0;
    [[dont_unroll]] for (uint first = team_member() * 4; first < p.k; first += 4 * TEAM_SIZE * 4) {
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint depth = first + i * TEAM_SIZE * 4;
            vec4 quad = fetch4(row, min(depth, p.k - 4), p.k, 0) - centre;
            total += depth < p.k ? dot(quad, squared ? quad : vec4(1)) : 0;
        }
    }
    return team_reduce(total) / float(p.k);
}

// Rows are normalized before they are rounded, since they may not fit in halves until then.
void measure_rows() {
    float centre = MODE == STANDARDIZED ? row_mean(0, false) : 0, variance = row_mean(centre, true);
    if (team_member() == 0) statistics[invocation_index() / TEAM_SIZE] = vec2(centre, inversesqrt(variance + p.epsilon));
    barrier();
    mean = statistics[line % ROWS].x;
    inverse_deviation = statistics[line % ROWS].y;
}

uvec2 row_halves(uint depth) {
    uint row = min(line % ROWS, p.rows - 1) * PARTS;
    vec4 quad = fetch4(row, depth, p.k, 0);
    if (MODE == NORMALIZED) quad *= inverse_deviation;
    if (MODE == STANDARDIZED) quad = fma((quad - mean) * inverse_deviation, fetch4(row + 1, depth, p.k, 0), fetch4(row + 2, depth, p.k, 0));
    [[unroll]] for (uint i = 0; i < 4; i++) watch(quad[i], FLOAT16);
    return uvec2(pack_halves(quad.xy), pack_halves(quad.zw));
}

void fetch_rows(uint first) {
    [[unroll]] for (uint i = 0; i < PIECES / STACKED; i++) {
        uint depth = depth_of(first, i * STACKED + line / ROWS), inside = min(depth, p.k - 8);
        uvec4 halves = uvec4(row_halves(inside), row_halves(inside + 4));
        values[i] = depth < p.k ? halves : uvec4(0);
    }
}

uvec4 weight_halves(uint fragment, uint piece) {
    uint at = fragment * LOADS + piece * 8 / CHUNK, quad = piece * 8 % CHUNK / 4;
    if (FORMAT == FLOAT16) return chunks[at];
    float scale = uintBitsToFloat(groups[at].x);
    vec4 low = weights_of(chunks[at], quad, groups[at]) * scale, high = weights_of(chunks[at], quad + 1, groups[at]) * scale;
    return uvec4(pack_factors(low.xy), pack_factors(low.zw), pack_factors(high.xy), pack_factors(high.zw));
}

void multiply_piece(uint piece) {
    uint own = area + line * PITCH + octet;
    subgroupBarrier();
    if (piece % STACKED == 0) areas[own] = values[piece / STACKED];
    [[unroll]] for (uint j = 0; j < ACROSS; j++) areas[own + (1 + j) * LINES] = weight_halves(j, piece);
    subgroupBarrier();
    Left rows;  // its lines beyond ROWS give sums that nothing reads
    coopMatLoad(rows, areas, area + piece % STACKED * ROWS * PITCH, PITCH, ROW_MAJOR);
    [[unroll]] for (uint j = 0; j < ACROSS; j++) {
        Right columns;
        coopMatLoad(columns, areas, area + (1 + j) * LINES, PITCH, COLUMN_MAJOR);
        sums[j] = coopMatMulAdd(rows, columns, sums[j]);
    }
}

void emit_sums() {
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < ACROSS; j++) coopMatStore(sums[j], areas, area + j * QUADS, ACROSS * QUADS, ROW_MAJOR);
    barrier();
    for (uint at = invocation_index(); at < p.rows * ACROSS * QUADS; at += GROUP_SIZE) {
        vec4 total = vec4(0);
        [[unroll]] for (uint i = 0; i < SUBGROUP_COUNT; i++) total += uintBitsToFloat(areas[i * AREA + at]);
        uint column = first_column + at % (ACROSS * QUADS) * 4;
        if (column < p.n) emit4(at / (ACROSS * QUADS), column, p.n, total);
    }
}

void run() {
    first_column = group_index() * ACROSS * FRAGMENT_N;
    if (first_column >= p.n) return;
    area = gl_SubgroupID * AREA;
    line = gl_SubgroupInvocationID / OCTETS;
    octet = gl_SubgroupInvocationID % OCTETS;
    [[unroll]] for (uint j = 0; j < ACROSS; j++) sums[j] = Sums(0);
    fetch_weights(gl_SubgroupID * STEP);
    if (MODE != PLAIN) measure_rows();
    [[dont_unroll]] for (uint done = 0; done < p.k; done += SUBGROUP_COUNT * STEP) {
        fetch_rows(done + gl_SubgroupID * STEP);
        multiply_piece(0);  // no loop: drivers unroll none that has a barrier in it
        multiply_piece(1);
        multiply_piece(2);
        multiply_piece(3);
        fetch_weights(done + (SUBGROUP_COUNT + gl_SubgroupID) * STEP);
    }
    emit_sums();
}

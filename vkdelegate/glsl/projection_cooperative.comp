#version 450
// Up to a fragment's height of rows, in float16, times a matrix of N by K weights, which is read once.
// A workgroup computes ACROSS square fragments of columns. Its subgroups take turns along K and never
// wait for each other. The sink is row by N.
//
// What bounds it is the count of cache lines and of rows of shared memory that it touches. So in a
// step, neighbouring invocations load a run of neighbouring chunks. Each round then takes the next
// eight weights of every chunk. That shuffles K, and the rows are read in the same order.
#include "lib/cooperative.glsl"

layout(push_constant) uniform Parameters {
    uint m, n, k, pitch;
    uint rows_offset, weights_offset, scales_offset;
    uint chain[25];
} p;

INPUT(0, weights)
INPUT(1, scales)
INPUT(2, rows)

#include "chain/chain.glsl"
#include "packed/chunks.glsl"

layout(constant_id = 0) const uint ROWS = 8;  // that are fetched; no fewer than a load covers
layout(constant_id = 1) const uint ACROSS = 1;
layout(constant_id = 2) const uint RUN = 8;  // in chunks

// A line is a row, or a column of weights. An octet is eight halves, and a piece is a fragment's depth.
const uint LINES_PER_LOAD = SUBGROUP_SIZE / RUN, LOADS = FRAGMENT_N / LINES_PER_LOAD, ROW_LOADS = ROWS / LINES_PER_LOAD;
const uint OCTETS = FRAGMENT_K / 8, PIECES = RUN / OCTETS, ROUNDS = CHUNK / 8, SUBGROUP_COUNT = GROUP_SIZE / SUBGROUP_SIZE;
// In octets. A subgroup's area holds the rows, then each fragment of columns in turn, and at last its sums.
const uint PITCH = RUN | 1, QUADS = ACROSS * FRAGMENT_N / 4;
const uint AREA = FRAGMENT_M * (PITCH > QUADS ? PITCH : QUADS);

shared uvec4 areas[SUBGROUP_COUNT * AREA];

uint area, line, place, first_column;  // the place is that in a run
uvec4 chunks[ACROSS * LOADS], row_octets[ROW_LOADS];
uvec2 groups[ACROSS * LOADS];
Left row_pieces[PIECES];
Sums sums[ACROSS];

void fetch_weights(uint chunk) {
    [[unroll]] for (uint i = 0; i < ACROSS * LOADS; i++) {
        uint column = min(first_column + i * LINES_PER_LOAD + line, p.n - 1);
        chunks[i] = load_chunk(column, chunk);
        groups[i] = load_group(column, chunk);
    }
}

void fetch_rows(uint octet) {
    [[unroll]] for (uint i = 0; i < ROW_LOADS; i++) {
        row_octets[i] = rows_quads[p.rows_offset / 8 + min(i * LINES_PER_LOAD + line, p.m - 1) * (p.k / 8) + octet];
    }
}

void share(uint load, uvec4 octet) { areas[area + (load * LINES_PER_LOAD + line) * PITCH + place] = octet; }

// The lines beyond ROWS give sums that nothing reads.
void load_rows(bool is_inside) {
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < ROW_LOADS; i++) share(i, is_inside ? row_octets[i] : uvec4(0));
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < PIECES; i++) coopMatLoad(row_pieces[i], areas, area + i * OCTETS, PITCH, ROW_MAJOR);
}

uvec4 next_octet(uint at) {
    if (FORMAT == FLOAT16) return chunks[at];
    float scale = uintBitsToFloat(groups[at].x);
    vec4 low = weights_of(chunks[at], 0, groups[at]) * scale, high = weights_of(chunks[at], 1, groups[at]) * scale;
    drop_eight(chunks[at], groups[at]);
    return uvec4(pack_factors(low.xy), pack_factors(low.zw), pack_factors(high.xy), pack_factors(high.zw));
}

void multiply_fragment(uint fragment) {
    if (fragment >= ACROSS) return;
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < LOADS; i++) share(i, next_octet(fragment % ACROSS * LOADS + i));
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < PIECES; i++) {
        Right columns;
        coopMatLoad(columns, areas, area + i * OCTETS, PITCH, COLUMN_MAJOR);
        sums[fragment % ACROSS] = coopMatMulAdd(row_pieces[i], columns, sums[fragment % ACROSS]);
    }
}

void multiply_run(uint first_chunk) {
    uint chunk = min(first_chunk + place, p.k / CHUNK - 1);
    fetch_weights(chunk);
    fetch_rows(chunk * ROUNDS);
    [[dont_unroll]] for (uint round = 0; round < ROUNDS; round++) {
        load_rows(chunk == first_chunk + place);
        if (ROUNDS > 1) fetch_rows(chunk * ROUNDS + min(round + 1, ROUNDS - 1));
        multiply_fragment(0);  // no loop: drivers unroll none that has a barrier in it
        multiply_fragment(1);
        multiply_fragment(2);
        multiply_fragment(3);
    }
}

void emit_sums() {
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < ACROSS; j++) coopMatStore(sums[j], areas, area + j * FRAGMENT_N / 4, QUADS, ROW_MAJOR);
    barrier();
    for (uint at = invocation_index(); at < p.m * QUADS; at += GROUP_SIZE) {
        vec4 total = vec4(0);
        [[unroll]] for (uint i = 0; i < SUBGROUP_COUNT; i++) total += uintBitsToFloat(areas[i * AREA + at]);
        uint column = first_column + at % QUADS * 4;
        if (column < p.n) emit4(at / QUADS, column, p.n, total);
    }
}

void run() {
    first_column = group_index() * ACROSS * FRAGMENT_N;
    if (first_column >= p.n) return;
    area = gl_SubgroupID * AREA;
    line = gl_SubgroupInvocationID / RUN;
    place = gl_SubgroupInvocationID % RUN;
    [[unroll]] for (uint j = 0; j < ACROSS; j++) sums[j] = Sums(0);
    [[dont_unroll]] for (uint first = gl_SubgroupID * RUN; first < p.k / CHUNK; first += SUBGROUP_COUNT * RUN) multiply_run(first);
    emit_sums();
}

#version 450
#pragma variant SUBGROUPS
// Up to four rows times a matrix of N by K weights, dense or quantized, which is read once in 16-byte
// chunks. A team computes four columns. The workgroup fetches the rows once, a slab of K at a time.
//
// The source is [row, part] by K. Its second part, if any, depends on the MODE:
//   NORMALIZED    the values by whose root mean square the row is divided
//   BLOCK_SCALED  the E8M0 scale of each value; a negative one cancels the whole launch
//   CHOSEN        which of several matrices, one below the other, the row takes; each row then has
//                 workgroups of its own
//   STANDARDIZED  a layer norm's gain; a third part is its bias
// The sink is row by N.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, n, k, pitch;
    float epsilon;
    uint weights_offset, scales_offset;
    uint chain[25];
} p;

INPUT(0, weights)
INPUT(1, scales)

#include "chain/chain.glsl"
#include "chain/touch.glsl"
#include "packed/chunks.glsl"

const uint PLAIN = 0, NORMALIZED = 1, BLOCK_SCALED = 2, CHOSEN = 3, STANDARDIZED = 4;
layout(constant_id = 0) const uint MODE = PLAIN;
layout(constant_id = 1) const uint ROWS = 1;  // at a time
layout(constant_id = 2) const uint TURNS = 1;  // the chunks of each column that a member has in flight
// Loops over the words of a chunk of codes, which leaves a compiler fewer values to hoard.
layout(constant_id = 3) const bool BY_WORDS = false;
// A team then finds a row's means by itself, and waits for no other.
layout(constant_id = 4) const bool IS_SHORT = false;

#define Partial vec4
Partial combine(Partial a, Partial b) { return a + b; }

#include "lib/team.glsl"

const uint QUADS = CHUNK / 4, PARTS = MODE == PLAIN ? 1 : MODE == STANDARDIZED ? 3 : 2;
const bool SHARES_SECOND = MODE == NORMALIZED || MODE == BLOCK_SCALED;
const uint SLAB_CHUNKS = TEAM_SIZE * TURNS, SLAB_QUADS = SLAB_CHUNKS * QUADS;
const uint PITCH = QUADS | 1;  // odd, to avoid bank conflicts

shared vec4 slab[ROWS * SLAB_CHUNKS * PITCH];
shared float second_parts[SHARES_SECOND ? ROWS * SLAB_CHUNKS * PITCH : 1];

uvec4 chunks[TURNS * 4];
uvec2 groups[TURNS * 4];  // the bits of each chunk's scale, and its zero or its fifth bits
vec4 sums[ROWS], products[ROWS], squares;  // products are those of one chunk, before its scale
vec4 means, inverse_deviations;  // of each row, for a layer norm

void fetch_weights(uint first_chunk, uint matrix, uint first_column) {
    [[unroll]] for (uint i = 0; i < TURNS * 4; i++) {
        uint column = matrix * p.n + min(first_column + i % 4, p.n - 1);
        uint chunk = min(first_chunk + i / 4 * TEAM_SIZE + team_member(), p.k / CHUNK - 1);
        chunks[i] = load_chunk(column, chunk);
        groups[i] = load_group(column, chunk);
    }
}

// For each row, the mean of its values less `centres`, or of the squares of those.
vec4 row_means(uint first_row, vec4 centres, bool squared) {
    const uint sharers = IS_SHORT ? TEAM_SIZE : GROUP_SIZE;
    vec4 totals = vec4(0);
    for (uint first = 0; first < p.k; first += sharers * 4) {
        uint depth = first + invocation_index() % sharers * 4;
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            vec4 values = fetch4(min(first_row + row, p.rows - 1) * PARTS, min(depth, p.k - 4), p.k, 0) - centres[row];
            totals[row] += depth < p.k ? dot(values, squared ? values : vec4(1)) : 0;
        }
    }
    if (!IS_SHORT) {
        barrier();
        partials[invocation_index()] = totals;
        barrier();
        totals = vec4(0);
        for (uint team = 0; team < TEAMS; team++) totals += partials[team * TEAM_SIZE + team_member()];
    }
    return team_reduce(totals) / float(p.k);
}

void share_slab(uint first_chunk, uint first_row) {
    barrier();
    [[unroll]] for (uint first = 0; first < ROWS * SLAB_QUADS; first += GROUP_SIZE) {
        uint at = first + invocation_index(), place = at / QUADS * PITCH + at % QUADS;
        uint row = min(first_row + at / SLAB_QUADS, p.rows - 1) * PARTS;
        uint depth = min(first_chunk * CHUNK + at % SLAB_QUADS * 4, p.k - 4);
        vec4 values = fetch4(row, depth, p.k, 0), second = SHARES_SECOND ? fetch4(row + 1, depth, p.k, 0) : vec4(0);
        if (MODE == STANDARDIZED) {
            uint which = min(at / SLAB_QUADS, ROWS - 1);
            values = (values - means[which]) * inverse_deviations[which];
            values = fma(values, fetch4(row + 1, depth, p.k, 0), fetch4(row + 2, depth, p.k, 0));
        }
        if (first + GROUP_SIZE > ROWS * SLAB_QUADS && at >= ROWS * SLAB_QUADS) break;
        slab[place] = values;
        if (SHARES_SECOND) second_parts[place] = MODE == NORMALIZED ? dot(second, second) : second.x;
    }
    barrier();
}

// The two scales together span more than float32 does, so they are applied in halves.
float block_scaled(float sum, float scale, float row_scale) {
    int exponent = int(scale + row_scale) - 2 * E8M0_BIAS;
    precise float scaled = sum * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
    return scale == 255 || row_scale == 255 ? NOT_A_NUMBER : scaled;
}

void multiply_quad(uint turn, uint quad, uint place, bool is_inside) {
    mat4 block;
    [[unroll]] for (uint i = 0; i < 4; i++) block[i] = weights_of(chunks[turn * 4 + i], quad, groups[turn * 4 + i]);
    block = transpose(block);
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        vec4 values = slab[row * SLAB_CHUNKS * PITCH + place + quad];
        [[unroll]] for (uint i = 0; i < 4; i++) products[row] = fma(block[i], vec4(values[i]), products[row]);
        float square = MODE == NORMALIZED ? second_parts[row * SLAB_CHUNKS * PITCH + place + quad] : 0;
        squares[row] += is_inside ? square : 0;
    }
}

// Chunks beyond K are multiplied too, since a branch could keep their loads from overlapping.
void multiply_chunks(uint turn, bool is_inside) {
    uint place = (turn * TEAM_SIZE + team_member()) * PITCH;
    [[unroll]] for (uint row = 0; row < ROWS; row++) products[row] = vec4(0);
    if (BY_WORDS) {
        [[dont_unroll]] for (uint word = 0; word < 4; word++) {
            [[unroll]] for (uint quad = 0; quad < QUADS / 4; quad++) multiply_quad(turn, quad, place + word * (QUADS / 4), is_inside);
            [[unroll]] for (uint i = 0; i < 4; i++) {
                chunks[turn * 4 + i].xyz = chunks[turn * 4 + i].yzw;
                if (HAS_FIFTH_BITS) groups[turn * 4 + i].y >>= 8;
            }
        }
    } else {
        [[unroll]] for (uint quad = 0; quad < QUADS; quad++) multiply_quad(turn, quad, place, is_inside);
    }
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float row_scale = MODE == BLOCK_SCALED ? second_parts[row * SLAB_CHUNKS * PITCH + place] : E8M0_BIAS;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            float scale = uintBitsToFloat(groups[turn * 4 + i].x);
            float product = IS_E2M1 ? block_scaled(products[row][i], scale, row_scale) : products[row][i] * scale;
            sums[row][i] += is_inside ? product : 0;
        }
    }
}

void run() {
    if (MODE == BLOCK_SCALED && fetch4(1, 0, p.k, 0).x < 0) return;
    if (IS_E2M1 && invocation_index() < 16) e2m1_values[invocation_index()] = decode_e2m1(invocation_index()).x;
    uint row_teams = ceil_div(p.n, 4 * TEAMS) * TEAMS, start = MODE == CHOSEN ? group_index() * TEAMS / row_teams : 0;
    uint end = MODE == CHOSEN ? min(start + 1, p.rows) : p.rows, column = (team_index() - start * row_teams) * 4;
    for (uint first_row = start; first_row < end; first_row += ROWS) {
        uint matrix = MODE == CHOSEN ? uint(fetch4(first_row * PARTS + 1, 0, p.k, 0).x) : 0;
        float touched = touch_sink(first_row, column < p.n ? column : 0);
        squares = vec4(0);
        [[unroll]] for (uint row = 0; row < ROWS; row++) sums[row] = vec4(0);
        for (uint first = 0; first < p.k / CHUNK; first += SLAB_CHUNKS) {
            fetch_weights(first, matrix, column);
            if (MODE == STANDARDIZED && first == 0) {  // while the first weights are on their way
                means = row_means(first_row, vec4(0), false);
                inverse_deviations = inversesqrt(row_means(first_row, means, true) + p.epsilon);
            }
            share_slab(first, first_row);
            [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
                multiply_chunks(turn, first + turn * TEAM_SIZE + team_member() < p.k / CHUNK);
            }
        }
        sums[0].x += zero_after(touched);
        vec4 factors = MODE == NORMALIZED ? inversesqrt(team_reduce(squares) / float(p.k) + p.epsilon) : vec4(1);
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            vec4 total = team_reduce(sums[row]) * factors[row];
            if (column < p.n && first_row + row < p.rows) emit4_together(first_row + row, column, p.n, total, team_member(), TEAM_SIZE);
        }
    }
}

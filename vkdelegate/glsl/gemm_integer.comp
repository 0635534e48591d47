#version 450
#pragma variant DOT
#pragma variant COOPERATIVE
// An exact tiled product of int8 matrices, M by K and N by K, with int32 sums. Rows are whole
// 16-byte chunks. The sink is M by N.
#if defined(COOPERATIVE)
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "lib/cooperative.glsl"
#elif defined(DOT)
#extension GL_EXT_integer_dot_product : require
#include "lib/common.glsl"
#else
#include "lib/common.glsl"
#endif

layout(push_constant) uniform Parameters {
    uint m, n, chunks;
    uint a_offset, a_pitch, b_offset, b_pitch;  // the pitches are in chunks
    uint chain[25];
} p;

INPUT(0, a)
INPUT(1, b)

#include "chain/chain.glsl"

layout(constant_id = 0) const uint TILE_M = 64;
layout(constant_id = 1) const uint TILE_N = 64;

// A step holds this many chunks of each row, as pairs of words. The spare ones avoid bank conflicts.
layout(constant_id = 2) const uint STEP_CHUNKS = 4;
const uint STEP_PAIRS = 2 * STEP_CHUNKS, PITCH = STEP_PAIRS + 2;
const uint MOVED = (TILE_M + TILE_N) * STEP_CHUNKS, LOADS = (MOVED + GROUP_SIZE - 1) / GROUP_SIZE;

shared uvec2 rows[(TILE_M + TILE_N) * PITCH];  // those of A, and then those of B

uint first_m, first_n;
uvec4 fetched[LOADS];

// Rows beyond the edge repeat the last one, and whatever lies beyond K reads as zero.
void fetch_step(uint first_chunk) {
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uint at = i * GROUP_SIZE + invocation_index(), row = at / STEP_CHUNKS, chunk = first_chunk + at % STEP_CHUNKS;
        if (chunk >= p.chunks) fetched[i] = uvec4(0);
        else if (row < TILE_M) fetched[i] = a_quads[p.a_offset / 16 + min(first_m + row, p.m - 1) * p.a_pitch + chunk];
        else fetched[i] = b_quads[p.b_offset / 16 + min(first_n + row - TILE_M, p.n - 1) * p.b_pitch + chunk];
    }
}

void share_step() {
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uint at = i * GROUP_SIZE + invocation_index(), place = at / STEP_CHUNKS * PITCH + at % STEP_CHUNKS * 2;
        if (!has_turn(i, MOVED)) continue;
        rows[place] = fetched[i].xy;
        rows[place + 1] = fetched[i].zw;
    }
}

void emit_sum(uint row, uint column, int sum) {
    if (first_m + row < p.m && first_n + column < p.n) emit_long(first_m + row, first_n + column, long_of(sum));
}

#ifdef COOPERATIVE  // four subgroups, each with two by two fragments

#define IntegerSums coopmat<int, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#define NO_SUMS IntegerSums(0)
const uint HELD = 4;

IntegerSums sums[HELD];
shared int results[TILE_M * TILE_N];

uint fragment_row(uint i) { return (gl_SubgroupID / 2 * 2 + i / 2) * FRAGMENT_M; }
uint fragment_column(uint i) { return (gl_SubgroupID % 2 * 2 + i % 2) * FRAGMENT_N; }

void multiply_step() {
    [[dont_unroll]] for (uint pair = 0; pair < STEP_PAIRS; pair += FRAGMENT_K / 8) {
        coopmat<int8_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA> lefts[2];
        coopmat<int8_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB> rights[2];
        [[unroll]] for (uint i = 0; i < 2; i++) {
            coopMatLoad(lefts[i], rows, fragment_row(2 * i) * PITCH + pair, PITCH, ROW_MAJOR);
            coopMatLoad(rights[i], rows, (TILE_M + fragment_column(i)) * PITCH + pair, PITCH, COLUMN_MAJOR);
        }
        [[unroll]] for (uint i = 0; i < HELD; i++) sums[i] = coopMatMulAdd(lefts[i / 2], rights[i % 2], sums[i]);
    }
}

void emit_tile() {
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        coopMatStore(sums[i], results, fragment_row(i) * TILE_N + fragment_column(i), TILE_N, ROW_MAJOR);
    }
    barrier();
    for (uint at = invocation_index(); at < TILE_M * TILE_N; at += GROUP_SIZE) emit_sum(at / TILE_N, at % TILE_N, results[at]);
}

#else  // a grid of invocations, each with every so-manyth row and column

#define NO_SUMS 0
const uint ACROSS = 4, GRID_N = TILE_N / ACROSS, GRID_M = GROUP_SIZE / GRID_N, HELD = TILE_M / GRID_M * ACROSS;

int sums[HELD];

uint own_row(uint i) { return i / ACROSS * GRID_M + invocation_index() / GRID_N; }
uint own_column(uint i) { return i % ACROSS * GRID_N + invocation_index() % GRID_N; }

int dot_bytes(uint left, uint right) {
#ifdef DOT
    return dotPacked4x8EXT(int(left), int(right));
#else
    ivec4 shifts = ivec4(24, 16, 8, 0), products = (ivec4(left) << shifts >> 24) * (ivec4(right) << shifts >> 24);
    return products.x + products.y + products.z + products.w;
#endif
}

void multiply_pair(uint pair) {
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        uvec2 left = rows[own_row(i) * PITCH + pair], right = rows[(TILE_M + own_column(i)) * PITCH + pair];
        sums[i] += dot_bytes(left.x, right.x) + dot_bytes(left.y, right.y);
    }
}

// A short step is for devices with few registers, which unrolling would fill with loads.
void multiply_step() {
    if (STEP_CHUNKS < 4) [[dont_unroll]] for (uint pair = 0; pair < STEP_PAIRS; pair++) multiply_pair(pair);
    else for (uint pair = 0; pair < STEP_PAIRS; pair++) multiply_pair(pair);
}

void emit_tile() {
    [[dont_unroll]] for (uint i = 0; i < HELD; i++) emit_sum(own_row(i), own_column(i), sums[i]);
}

#endif

void run() {
    uint down = ceil_div(p.m, TILE_M);
    first_m = group_index() % down * TILE_M;
    first_n = group_index() / down * TILE_N;
    if (first_n >= p.n) return;
    fetch_step(0);
    [[unroll]] for (uint i = 0; i < HELD; i++) sums[i] = NO_SUMS;
    for (uint chunk = 0; chunk < p.chunks; chunk += STEP_CHUNKS) {
        barrier();
        share_step();
        barrier();
        fetch_step(chunk + STEP_CHUNKS);
        multiply_step();
    }
    emit_tile();
}

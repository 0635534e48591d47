#version 450
#pragma variant PACKED
// A tiled matrix product on cooperative matrices: float16 operands, float32 sums.
#include "lib/cooperative.glsl"
#include "gemm/operands.glsl"

#define Chunk uvec4
const uint CHUNK = 8;
Chunk a_chunk(uint index) { return a_quads[index / CHUNK]; }
#ifdef PACKED
#include "packed/loader.glsl"
#else
Chunk b_chunk(uint index) { return b_quads[index / CHUNK]; }
Chunk b_decoded(Chunk fetched) { return fetched; }
#endif

#include "gemm/tiles.glsl"

// The subgroups form a grid over the tile. Those along K sum different parts of each step.
layout(constant_id = 10) const uint SUBGROUPS_M = 2;
layout(constant_id = 11) const uint SUBGROUPS_N = 2;
layout(constant_id = 12) const uint SUBGROUPS_K = 1;
// With two copies of the tiles in shared memory, a step needs one barrier instead of two.
layout(constant_id = 13) const uint COPIES = 1;
// How many rows of fragments of each subgroup leave through shared memory at a time.
layout(constant_id = 14) const uint PASS_FRAGMENTS = 1;

const uint DOWN = TILE_M / SUBGROUPS_M / FRAGMENT_M, ACROSS = TILE_N / SUBGROUPS_N / FRAGMENT_N;
const uint DEPTH = TILE_K / SUBGROUPS_K;

// Sizes in chunks. The spare one in each row avoids bank conflicts.
const uint A_PITCH = A_ROW_CHUNKS + 1, B_PITCH = B_ROW_CHUNKS + 1, SUMS_PITCH = TILE_N / 4 + 1;
const uint A_SIZE = TILE_M * A_PITCH, COPY_SIZE = A_SIZE + B_ROWS * B_PITCH;
const uint PASS_HEIGHT = PASS_FRAGMENTS * FRAGMENT_M, PASS_ROWS = SUBGROUPS_M * PASS_HEIGHT;
const uint SUMS_SIZE = SUBGROUPS_K * PASS_ROWS * SUMS_PITCH;

shared uvec4 tiles[COPIES * COPY_SIZE > SUMS_SIZE ? COPIES * COPY_SIZE : SUMS_SIZE];

Sums sums[DOWN * ACROSS];
uint subgroup_m, subgroup_n, subgroup_k;

void share_step(uint stage, uint copy) {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (moves_a(i)) tiles[copy + a_place(i).x * A_PITCH + a_place(i).y] = a_fetched[stage * A_LOADS + i];
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        if (moves_b(i)) tiles[copy + A_SIZE + b_place(i).x * B_PITCH + b_place(i).y] = b_decoded(b_fetched[stage * B_LOADS + i]);
    }
}

void multiply_step(uint copy) {
    [[unroll]] for (uint step = 0; step < DEPTH; step += FRAGMENT_K) {
        uint k = subgroup_k * DEPTH + step;
        Right rights[ACROSS];
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            uint n = (subgroup_n * ACROSS + j) * FRAGMENT_N;
            if (B_IS_K_BY_N) coopMatLoad(rights[j], tiles, copy + A_SIZE + k * B_PITCH + n / CHUNK, B_PITCH, ROW_MAJOR);
            else coopMatLoad(rights[j], tiles, copy + A_SIZE + n * B_PITCH + k / CHUNK, B_PITCH, COLUMN_MAJOR);
        }
        [[unroll]] for (uint i = 0; i < DOWN; i++) {
            Left left;
            uint m = (subgroup_m * DOWN + i) * FRAGMENT_M;
            coopMatLoad(left, tiles, copy + m * A_PITCH + k / CHUNK, A_PITCH, ROW_MAJOR);
            [[unroll]] for (uint j = 0; j < ACROSS; j++) {
                sums[i * ACROSS + j] = coopMatMulAdd(left, rights[j], sums[i * ACROSS + j]);
            }
        }
    }
}

// A fragment's layout is the driver's secret, so results find their places through shared memory.
void emit_pass(uint pass) {
    barrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        if (i / PASS_FRAGMENTS != pass) continue;
        uint row = subgroup_k * PASS_ROWS + subgroup_m * PASS_HEIGHT + i % PASS_FRAGMENTS * FRAGMENT_M;
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            uint quad = (subgroup_n * ACROSS + j) * FRAGMENT_N / 4;
            coopMatStore(sums[i * ACROSS + j], tiles, row * SUMS_PITCH + quad, SUMS_PITCH, ROW_MAJOR);
        }
    }
    barrier();
    const uint quads = TILE_N / 4, rows_at_once = GROUP_SIZE / quads;
    [[unroll]] for (uint first = 0; first < PASS_ROWS; first += rows_at_once) {
        uint row = first + invocation_index() / quads, quad = invocation_index() % quads;
        if (rows_at_once > PASS_ROWS && row >= PASS_ROWS) break;
        vec4 values = uintBitsToFloat(tiles[row * SUMS_PITCH + quad]);
        [[unroll]] for (uint part = 1; part < SUBGROUPS_K; part++) {
            values += uintBitsToFloat(tiles[(part * PASS_ROWS + row) * SUMS_PITCH + quad]);
        }
        emit_quad(row / PASS_HEIGHT * DOWN * FRAGMENT_M + pass * PASS_HEIGHT + row % PASS_HEIGHT, quad * 4, values);
    }
}

void main() {
    if (!locate_tile()) return;
    subgroup_n = gl_SubgroupID % SUBGROUPS_N;
    subgroup_m = gl_SubgroupID / SUBGROUPS_N % SUBGROUPS_M;
    subgroup_k = SUBGROUPS_K == 1 ? 0 : gl_SubgroupID / (SUBGROUPS_N * SUBGROUPS_M);
    [[unroll]] for (uint stage = 0; stage < PREFETCH; stage++) fetch_step(stage, first_k + stage * TILE_K);
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0);

    uint copy = 0;
    for (uint start = first_k; start < end_k; start += PREFETCH * TILE_K) {
        [[unroll]] for (uint stage = 0; stage < PREFETCH; stage++) {
            uint k = start + stage * TILE_K;
            if (stage > 0 && k >= end_k) break;
            if (COPIES == 1) barrier();
            share_step(stage, copy);
            barrier();
            fetch_step(stage, k + PREFETCH * TILE_K);
            multiply_step(copy);
            if (COPIES == 2) copy = COPY_SIZE - copy;
        }
    }
    [[dont_unroll]] for (uint pass = 0; pass < DOWN / PASS_FRAGMENTS; pass++) emit_pass(pass);
}

#version 450
#pragma variant PACKED
#pragma variant SOURCED
#pragma variant SPLIT
#pragma variant SPLIT PACKED
#pragma variant SPLIT SOURCED
// A tiled matrix product on cooperative matrices: float16 operands, float32 sums.
#include "lib/cooperative.glsl"
#include "gemm/operands.glsl"

#define Chunk uvec4
const uint CHUNK = 8;
#ifdef SOURCED
#include "gemm/sourced.glsl"
#else
Chunk a_chunk(uint index) { return a_quads[index]; }
#endif
#ifdef PACKED
#include "packed/loader.glsl"
#else
Chunk b_chunk(uint index) { return b_quads[index]; }
Chunk b_decoded(Chunk fetched) { return fetched; }
#endif

#include "gemm/tiles.glsl"

// The subgroups form a grid over the tile. Those along K sum different parts of each step.
layout(constant_id = 10) const uint SUBGROUPS_M = 2;
layout(constant_id = 11) const uint SUBGROUPS_N = 2;
layout(constant_id = 12) const uint SUBGROUPS_K = 1;
// How many rows of fragments of each subgroup leave through shared memory at a time.
layout(constant_id = 13) const uint PASS_FRAGMENTS = 1;

const uint DOWN = TILE_M / SUBGROUPS_M / FRAGMENT_M, ACROSS = TILE_N / SUBGROUPS_N / FRAGMENT_N;
const uint DEPTH = TILE_K / SUBGROUPS_K;

// Sizes in chunks. The spare ones in each row avoid bank conflicts.
const uint A_PITCH = A_ROW_CHUNKS + 1, B_PITCH = B_ROW_CHUNKS + 1, SUMS_PITCH = TILE_N / 4 + 2;
const uint A_SIZE = TILE_M * A_PITCH, OPERANDS_SIZE = A_SIZE + (B_IS_UNSHARED ? 0 : B_ROWS * B_PITCH);
const uint PASS_ROWS = SUBGROUPS_M * PASS_FRAGMENTS * FRAGMENT_M;
const uint SUMS_SIZE = SUBGROUPS_K * PASS_ROWS * SUMS_PITCH;
// An invocation emits one quad of columns, in every so-manyth row.
const uint QUADS = TILE_N / 4, ROW_STEP = GROUP_SIZE / QUADS, TURNS = PASS_ROWS / ROW_STEP;
const uint SPARE_ROWS = PASS_ROWS % ROW_STEP;
const uint BATCH = SINK_WIDTH == 1 ? 1 : SPARE_ROWS != 0 ? 1 : TURNS <= 8 ? TURNS : TURNS % 8 == 0 ? 8 : TURNS % 4 == 0 ? 4 : 1;

shared uvec4 tiles[OPERANDS_SIZE > SUMS_SIZE ? OPERANDS_SIZE : SUMS_SIZE];

Sums sums[DOWN * ACROSS];
uint subgroup_m, subgroup_n, subgroup_k;

#include "gemm/unshared.glsl"

// The subgroups take turns down the tile, so that the rows of a pass lie together.
uint fragment_row(uint i) { return (i * SUBGROUPS_M + subgroup_m) * FRAGMENT_M; }

void share_step() {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (moves_a(i)) tiles[a_place(i).x * A_PITCH + a_place(i).y] = a_fetched[i];
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        if (moves_b(i)) tiles[A_SIZE + b_place(i).x * B_PITCH + b_place(i).y] = b_decoded(b_fetched[i]);
    }
}

void multiply_step() {
    [[unroll]] for (uint step = 0; step < DEPTH; step += FRAGMENT_K) {
        uint k = subgroup_k * DEPTH + step;
        Right rights[ACROSS];
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            uint n = (subgroup_n * ACROSS + j) * FRAGMENT_N;
            if (B_IS_UNSHARED) rights[j] = as_right(own_chunks[step / FRAGMENT_K * ACROSS + j]);
            else if (B_IS_K_BY_N) coopMatLoad(rights[j], tiles, A_SIZE + k * B_PITCH + n / CHUNK, B_PITCH, ROW_MAJOR);
            else coopMatLoad(rights[j], tiles, A_SIZE + n * B_PITCH + k / CHUNK, B_PITCH, COLUMN_MAJOR);
        }
        [[unroll]] for (uint i = 0; i < DOWN; i++) {
            Left left;
            coopMatLoad(left, tiles, fragment_row(i) * A_PITCH + k / CHUNK, A_PITCH, ROW_MAJOR);
            [[unroll]] for (uint j = 0; j < ACROSS; j++) {
                sums[i * ACROSS + j] = coopMatMulAdd(left, rights[j], sums[i * ACROSS + j]);
            }
        }
        if (B_IS_UNSHARED) fetch_own(step / FRAGMENT_K);
    }
}

#ifdef SPLIT
#include "gemm/split.glsl"
#endif

uint result_row(uint pass, uint row) { return first_m + pass * PASS_ROWS + row; }

void emit_row(uint pass, uint row, uint column) {
    uint at = row * SUMS_PITCH + invocation_index() % QUADS;
    vec4 values = uintBitsToFloat(tiles[at]);
    [[unroll]] for (uint part = 1; part < SUBGROUPS_K; part++) {
        values += uintBitsToFloat(tiles[at + part * PASS_ROWS * SUMS_PITCH]);
    }
#ifdef SPLIT
    scratch_quads[partial_at(group_index(), pass * PASS_ROWS + row)] = values;
#else
    emit4(first_sink_row + result_row(pass, row), column, p.n, values);
#endif
}

// A fragment's layout is the driver's secret, so results find their places through shared memory.
void emit_pass(uint pass) {
    barrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        if (i / PASS_FRAGMENTS != pass) continue;
        uint row = subgroup_k * PASS_ROWS + fragment_row(i % PASS_FRAGMENTS);
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            uint quad = (subgroup_n * ACROSS + j) * FRAGMENT_N / 4;
            coopMatStore(sums[i * ACROSS + j], tiles, row * SUMS_PITCH + quad, SUMS_PITCH, ROW_MAJOR);
        }
    }
    barrier();
    uint column = first_n + invocation_index() % QUADS * 4;
    if (column >= p.n) return;
    // With no branch among them, the loads of a batch's chains overlap.
    [[dont_unroll]] for (uint row = invocation_index() / QUADS; row < PASS_ROWS; row += BATCH * ROW_STEP) {
        if (BATCH > 1 && result_row(pass, row + (BATCH - 1) * ROW_STEP) < p.m) {
            [[unroll]] for (uint i = 0; i < BATCH; i++) emit_row(pass, row + i * ROW_STEP, column);
            continue;
        }
        [[dont_unroll]] for (uint i = 0; i < BATCH && result_row(pass, row + i * ROW_STEP) < p.m; i++) {
            emit_row(pass, row + i * ROW_STEP, column);
        }
    }
}

void run() {
    if (!locate_tile()) return;
    subgroup_n = gl_SubgroupID % SUBGROUPS_N;
    subgroup_m = gl_SubgroupID / SUBGROUPS_N % SUBGROUPS_M;
    subgroup_k = SUBGROUPS_K == 1 ? 0 : gl_SubgroupID / (SUBGROUPS_N * SUBGROUPS_M);
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0);
    [[unroll]] for (uint step = 0; B_IS_UNSHARED && step < OWN_STEPS; step++) fetch_own(step);
    multiply_steps();
    for (uint pass = 0; pass < DOWN / PASS_FRAGMENTS; pass++) emit_pass(pass);
#ifdef SPLIT
    finish_tile();
#endif
}

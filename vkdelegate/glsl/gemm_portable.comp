#version 450
#pragma variant PACKED
// A tiled matrix product for any device. Each invocation keeps a block of sums in registers.
#include "lib/common.glsl"
#include "gemm/operands.glsl"

#define Chunk vec4
const uint CHUNK = 4;
Chunk a_chunk(uint index) { return a_load4(index * CHUNK); }
#ifdef PACKED
#include "packed/loader.glsl"
#else
Chunk b_chunk(uint index) { return b_load4(index * CHUNK); }
#endif

#include "gemm/tiles.glsl"

// The invocations form a grid over the tile, and each takes every so-manyth row and quad.
layout(constant_id = 10) const uint INVOCATIONS_N = 16;
const uint INVOCATIONS_M = GROUP_SIZE / INVOCATIONS_N;
const uint DOWN = TILE_M / INVOCATIONS_M, ACROSS = TILE_N / 4 / INVOCATIONS_N;

// Both are laid out so that neighbouring invocations read neighbouring chunks.
const uint A_PITCH = TILE_M + 1, B_PITCH = TILE_N + 1;
shared vec4 a_tile[A_ROW_CHUNKS * A_PITCH];
shared vec4 b_tile[A_ROW_CHUNKS * B_PITCH];

vec4 sums[DOWN * ACROSS];
uint m = invocation_index() / INVOCATIONS_N, n = invocation_index() % INVOCATIONS_N;

// B is held as 4 by 4 blocks, each of four chunks that run along K, or along N.
uint b_slot(uint depth_block, uint column_block, uint chunk) {
    return depth_block * B_PITCH + chunk * (TILE_N / 4) + column_block;
}

void share_step() {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (moves_a(i)) a_tile[a_place(i).y * A_PITCH + a_place(i).x] = a_fetched[i];
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint row = b_place(i).x, chunk = b_place(i).y;
        if (moves_b(i)) b_tile[B_IS_K_BY_N ? b_slot(row / 4, chunk, row % 4) : b_slot(chunk, row / 4, row % 4)] = b_fetched[i];
    }
}

void multiply_step() {
    [[unroll]] for (uint depth = 0; depth < A_ROW_CHUNKS; depth++) {
        mat4 blocks[ACROSS];
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            [[unroll]] for (uint c = 0; c < 4; c++) blocks[j][c] = b_tile[b_slot(depth, j * INVOCATIONS_N + n, c)];
            if (!B_IS_K_BY_N) blocks[j] = transpose(blocks[j]);
        }
        [[unroll]] for (uint i = 0; i < DOWN; i++) {
            vec4 left = a_tile[depth * A_PITCH + i * INVOCATIONS_M + m];
            [[unroll]] for (uint c = 0; c < 4; c++) {
                [[unroll]] for (uint j = 0; j < ACROSS; j++) {
                    sums[i * ACROSS + j] = fma(vec4(left[c]), blocks[j][c], sums[i * ACROSS + j]);
                }
            }
        }
    }
}

void emit_quad(uint tile_row, uint tile_column, vec4 values) {
    uint row = first_m + tile_row, column = first_n + tile_column;
    if (row < p.m && column < p.n) emit4(first_sink_row + row, column, p.n, values);
}

void run() {
    if (!locate_tile()) return;
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = vec4(0);
    multiply_steps();

    // The sums shift through the first row, so that the epilogue's code exists only once a quad.
    [[dont_unroll]] for (uint i = 0; i < DOWN; i++) {
        [[unroll]] for (uint j = 0; j < ACROSS; j++) emit_quad(i * INVOCATIONS_M + m, (j * INVOCATIONS_N + n) * 4, sums[j]);
        [[unroll]] for (uint j = ACROSS; j < DOWN * ACROSS; j++) sums[j - ACROSS] = sums[j];
    }
}

#version 450
#pragma variant PACKED
#pragma variant HALF
#pragma variant HALF PACKED
// A tiled matrix product for any device. The HALF variants sum each step along K in float16.
#ifdef HALF
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#include "lib/common.glsl"
#include "lib/quads.glsl"
#include "gemm/operands.glsl"

// A chunk is four elements as they are stored. It is decoded only once its load has had time.
#define Chunk uvec4
const uint CHUNK = 4;
QUAD_FETCH(a)
Chunk a_chunk(uint index) { return a_fetch4(index); }
vec4 a_decoded(Chunk fetched) { return unpack_quad(fetched, a_type); }
#ifdef PACKED
#include "packed/loader.glsl"
#else
QUAD_FETCH(b)
Chunk b_chunk(uint index) { return b_fetch4(index); }
vec4 b_decoded(Chunk fetched) { return unpack_quad(fetched, b_type); }
#endif

#include "gemm/tiles.glsl"
#include "gemm/grid.glsl"

// Shared memory holds halves. A is then stored as halves, and so is B unless it holds codes.
layout(constant_id = 10) const bool SHARES_HALVES = false;
// How many chunks along K are multiplied between two turns of a loop.
layout(constant_id = 11) const uint UNROLLED = 1;

// A's tile and then B's, each as one run for every chunk along K.
const uint A_PITCH = TILE_M + 1, B_PITCH = TILE_N + 1, B_START = A_ROW_CHUNKS * A_PITCH;
const uint SLOTS = UNSHARED || K_MAJOR ? 1 : B_START + A_ROW_CHUNKS * B_PITCH;
shared vec4 floats[SHARES_HALVES ? 1 : SLOTS];
shared uvec2 halves[SHARES_HALVES ? SLOTS : 1];

uint a_slot(uint depth, uint row) { return depth * A_PITCH + row; }
// B is held as 4 by 4 blocks, each of four chunks that run along K, or along N.
uint b_slot(uint depth, uint quad, uint chunk) { return B_START + depth * B_PITCH + column_slot(quad, chunk); }

void share(uint slot, Chunk fetched, vec4 values, uint type) {
    if (!SHARES_HALVES) {
        floats[slot] = values;
    } else if (type == FLOAT16) {
        halves[slot] = fetched.xy;
    } else {
        [[unroll]] for (uint i = 0; i < 4; i++) watch(values[i], FLOAT16);
        halves[slot] = uvec2(pack_factors(values.xy), pack_factors(values.zw));
    }
}

vec4 shared_quad(uint slot) { return SHARES_HALVES ? unpack_quad(halves[slot].xyxy, FLOAT16) : floats[slot]; }

void share_step() {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (moves_a(i)) share(a_slot(a_place(i).y, a_place(i).x), a_fetched[i], a_decoded(a_fetched[i]), a_type);
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint row = b_place(i).x, chunk = b_place(i).y;
        uint slot = B_IS_K_BY_N ? b_slot(row / 4, chunk, row % 4) : b_slot(chunk, row / 4, row % 4);
        if (moves_b(i)) share(slot, b_fetched[i], b_decoded(b_fetched[i]), b_type);
    }
}

void multiply_floats(uint depth) {
    mat4 blocks[ACROSS];
    [[unroll]] for (uint j = 0; j < ACROSS; j++) {
        [[unroll]] for (uint c = 0; c < 4; c++) {
            blocks[j][c] = UNSHARED ? b_decoded(b_fetched[c % B_LOADS]) : shared_quad(b_slot(depth, own_quad(j), c));
        }
        if (!B_IS_K_BY_N) blocks[j] = transpose(blocks[j]);
    }
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        vec4 left = UNSHARED ? a_decoded(a_fetched[i % A_LOADS]) : shared_quad(a_slot(depth, own_row(i)));
        [[unroll]] for (uint c = 0; c < 4; c++) {
            [[unroll]] for (uint j = 0; j < ACROSS; j++) {
                sums[i * ACROSS + j] = fma(vec4(left[c]), blocks[j][c], sums[i * ACROSS + j]);
            }
        }
    }
}

#ifdef HALF
#include "gemm/half_sums.glsl"
#else
#include "gemm/transposed.glsl"

void multiply_step() {
    [[dont_unroll]] for (uint first = 0; first < A_ROW_CHUNKS; first += UNROLLED) {
        [[unroll]] for (uint depth = 0; depth < UNROLLED; depth++) multiply_floats(first + depth);
    }
}

// Nothing is fetched ahead: these tiles are for devices with few registers.
void multiply_unshared_steps() {
    fetch_step(true);
    multiply_floats(0);
    [[dont_unroll]] while (step_k > first_k) {
        step_back(true);
        fetch_step(false);
        multiply_floats(0);
    }
}

void multiply_all() {
    if (UNSHARED) multiply_unshared_steps();
    else if (K_MAJOR) multiply_transposed_steps();
    else multiply_steps();
}

#endif

void run() {
    if (!start_tile()) return;
    multiply_all();
    emit_tile();
}

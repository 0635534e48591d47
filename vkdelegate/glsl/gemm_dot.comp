#version 450
// A tiled product of quantized rows (see quantize_rows.comp) with quantized weights, N by K, by dot
// products of four bytes. A block of 32 is summed exactly, and then scaled.
#extension GL_EXT_integer_dot_product : require
#include "lib/common.glsl"
#include "gemm/operands.glsl"
#include "packed/codes.glsl"

// Both start their bindings.
INPUT(2, scales)
INPUT(3, a_factors)

// A block's codes. The factors of A are its scale and its sum; for B, see fetch_codes in packed/loader.glsl.
struct Chunk { uvec4 low, high; uvec2 factors; };
#define NO_CHUNK Chunk(uvec4(0), uvec4(0), uvec2(0))
const uint CHUNK = 32;

Chunk a_chunk(uint index) { return Chunk(a_quads[2 * index], a_quads[2 * index + 1], a_factors_pairs[index]); }

Chunk b_chunk(uint index) {
    Chunk fetched = NO_CHUNK;
    fetched.low = b_quads[index * (CODE_BITS / 4)];
    if (CODE_BITS == 8) fetched.high = b_quads[2 * index + 1];
    uint group = (index - p.b_offset / CHUNK) / max(SCALE_GROUP / CHUNK, 1);
    if (HAS_ZEROS) fetched.factors = scales_pairs[group];
    else if (SCALE_GROUP != 0) fetched.factors = uvec2(scales_words[word_index(group, scales_type)], group);
    return fetched;
}

#include "gemm/tiles.glsl"
#include "gemm/grid.glsl"

// How many blocks along K are multiplied between two turns of a loop.
layout(constant_id = 11) const uint UNROLLED = 1;

const bool IS_OFFSET = HAS_ZEROS || FORMAT == UINT8;

// For each block along K, a run of A's rows and then of B's columns.
const uint PITCH = TILE_M + TILE_N + 1, SLOTS = A_ROW_CHUNKS * PITCH;
shared ivec4 lows[SLOTS], highs[SLOTS];
shared float block_scales[SLOTS];
shared float block_offsets[IS_OFFSET ? SLOTS : 1];  // A's sum; B's zero times its scale

void share(uint slot, uvec4 low, uvec4 high, vec2 factors) {
    lows[slot] = ivec4(low);
    highs[slot] = ivec4(high);
    block_scales[slot] = factors.x;
    if (IS_OFFSET) block_offsets[slot] = factors.y;
}

// Four-bit codes become the upper halves of bytes, the even ones first. Unsigned ones lose 128.
void share_weights(uint slot, Chunk fetched) {
    float scale = SCALE_GROUP == 0 ? 1 : unpack_float(fetched.factors.x, fetched.factors.y, scales_type);
    float offset = scale * ((HAS_ZEROS ? uintBitsToFloat(fetched.factors.y) : 0) - (FORMAT == UINT8 ? 128 : 0));
    const uint flipped = FORMAT == UINT8 ? 0x80808080u : 0;
    if (FORMAT == INT4) share(slot, fetched.low << 4 & 0xF0F0F0F0u, fetched.low & 0xF0F0F0F0u, vec2(scale / 16, offset));
    else share(slot, fetched.low ^ flipped, fetched.high ^ flipped, vec2(scale, offset));
}

void share_step() {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        Chunk fetched = a_fetched[i];
        if (moves_a(i)) share(a_place(i).y * PITCH + a_place(i).x, fetched.low, fetched.high, uintBitsToFloat(fetched.factors));
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint column = b_place(i).x;
        if (moves_b(i)) share_weights(b_place(i).y * PITCH + TILE_M + column_slot(column / 4, column % 4), b_fetched[i]);
    }
}

int add_dots(int sum, ivec4 left, ivec4 right) {
    [[unroll]] for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(left[i], right[i]);
    return sum;
}

void multiply_quad(uint start, uint j) {
    ivec4 low[4], high[4];
    vec4 scales, offsets;
    [[unroll]] for (uint c = 0; c < 4; c++) {
        uint slot = start + TILE_M + column_slot(own_quad(j), c);
        low[c] = lows[slot];
        high[c] = highs[slot];
        scales[c] = block_scales[slot];
        if (IS_OFFSET) offsets[c] = block_offsets[slot];
    }
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        uint slot = start + own_row(i);
        ivec4 left_low = lows[slot], left_high = highs[slot], dots;
        [[unroll]] for (uint c = 0; c < 4; c++) dots[c] = add_dots(add_dots(0, left_low, low[c]), left_high, high[c]);
        sums[i * ACROSS + j] = fma(vec4(dots), scales * block_scales[slot], sums[i * ACROSS + j]);
        if (IS_OFFSET) sums[i * ACROSS + j] -= offsets * block_offsets[slot];
    }
}

void multiply_step() {
    [[dont_unroll]] for (uint start = 0; start < SLOTS; start += UNROLLED * PITCH) {
        [[unroll]] for (uint at = 0; at < UNROLLED * ACROSS; at++) multiply_quad(start + at / ACROSS * PITCH, at % ACROSS);
    }
}

void run() {
    if (!start_tile()) return;
    multiply_steps();
    emit_tile();
}

#version 450
// Rounds rows to int8 for gemm_dot.comp. Each invocation takes a block of 32, which gets a scale of
// its own and the sum of its rounded values. A block that is not finite gets the scale NaN.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, blocks;
    uint chain[30];
} p;

OUTPUT(0, codes)
OUTPUT(1, factors)

#include "chain/chain.glsl"

// The order in which four-bit weights unpack.
layout(constant_id = 0) const bool EVENS_FIRST = false;

const uint SMALLEST = 0x04800000u;  // 2^-118, whose scale and its inverse are normal floats

uint bytes(ivec4 values) {
    uvec4 placed = (uvec4(values) & 0xFFu) << uvec4(0, 8, 16, 24);
    return placed.x | placed.y | placed.z | placed.w;
}

void run() {
    uint block = group_index() * GROUP_SIZE + invocation_index(), row = block / p.blocks;
    if (row >= p.rows) return;
    vec4 values[8];
    uvec4 sizes = uvec4(SMALLEST);
    [[unroll]] for (uint i = 0; i < 8; i++) {
        values[i] = fetch4(row, (block - row * p.blocks) * 32 + 4 * i, p.blocks * 32, 0);
        sizes = max(sizes, floatBitsToUint(values[i]) & 0x7FFFFFFFu);
    }
    uint largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    float scale = uintBitsToFloat(largest) / 127, inverse = 1 / scale;

    uvec4 words[2];
    ivec4 sums = ivec4(0);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        ivec4 first = ivec4(roundEven(values[2 * i] * inverse)), second = ivec4(roundEven(values[2 * i + 1] * inverse));
        sums += first + second;
        if (EVENS_FIRST) {
            words[0][i] = bytes(ivec4(first.xz, second.xz));
            words[1][i] = bytes(ivec4(first.yw, second.yw));
        } else {
            words[i / 2][i % 2 * 2] = bytes(first);
            words[i / 2][i % 2 * 2 + 1] = bytes(second);
        }
    }
    codes_quads[2 * block] = words[0];
    codes_quads[2 * block + 1] = words[1];
    uvec2 factors = floatBitsToUint(scale * vec2(1, sums.x + sums.y + sums.z + sums.w));
    factors_pairs[block] = largest < 0x7F800000u ? factors : uvec2(0x7FC00000u);
}

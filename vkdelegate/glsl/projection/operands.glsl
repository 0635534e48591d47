// What both kernels for a few rows share: their parameters, and the weights in 16-byte chunks.
//
// The source is [row, part] by K. Its second part, if any, depends on the MODE:
//   NORMALIZED    the values by whose root mean square the row is divided
//   BLOCK_SCALED  the E8M0 scale of each value; a negative one cancels the whole launch
//   CHOSEN        which of several matrices, one below the other, the row takes; each row then has
//                 workgroups of its own
//   STANDARDIZED  a layer norm's gain; a third part is its bias
// The sink is row by N.

layout(push_constant) uniform Parameters {
    uint rows, n, k, pitch;  // the pitch is in chunks
    float epsilon;
    uint weights_offset, scales_offset;
    uint chain[25];
} p;

INPUT(0, weights)
INPUT(1, scales)

#include "chain/chain.glsl"
#include "packed/codes.glsl"

const uint PLAIN = 0, NORMALIZED = 1, BLOCK_SCALED = 2, CHOSEN = 3, STANDARDIZED = 4;
layout(constant_id = 0) const uint MODE = PLAIN;
layout(constant_id = 1) const uint ROWS = 1;  // at a time

const uint CHUNK = 128 / CODE_BITS, PARTS = MODE == PLAIN ? 1 : MODE == STANDARDIZED ? 3 : 2;

// Looking a code up takes half the instructions that working it out does.
shared float e2m1_values[16];

uvec4 load_chunk(uint column, uint chunk) {
    return weights_quads[p.weights_offset / (128 / bits_of(weights_type)) + column * p.pitch + chunk];
}

uvec2 load_group(uint column, uint chunk) {
    if (SCALE_GROUP == 0) return floatBitsToUint(vec2(1, 0));
    const uint chunks_per_group = SCALE_GROUP == 0 ? 1 : SCALE_GROUP / CHUNK;
    uint index = column * (p.k / CHUNK / chunks_per_group) + chunk / chunks_per_group;
    if (HAS_ZEROS) return scales_pairs[p.scales_offset / 2 + index];
    if (HAS_FIFTH_BITS) {
        uint word = p.scales_offset / 2 + fields_word(index);
        return split_fields(uvec2(scales_words[word], scales_words[word + 1]), index);
    }
    float scale = IS_E2M1 ? float(scales_load_long(p.scales_offset + index).x) : scales_load(p.scales_offset + index);
    return uvec2(floatBitsToUint(scale), 0);
}

vec4 weights_of(uvec4 chunk, uint quad, uvec2 group) {
    if (CODE_BITS == 32) return uintBitsToFloat(chunk);
    if (CODE_BITS == 16) return vec4(unpack_pair(chunk[quad * 2 % 4], FORMAT), unpack_pair(chunk[(quad * 2 + 1) % 4], FORMAT));
    uint word = CODE_BITS == 8 ? chunk[quad % 4] : chunk[quad / 2] >> quad % 2 * 16;
    if (HAS_FIFTH_BITS) return with_fifth_bits(decode_integers(word, 0), group.y >> 4 * quad);
    if (!IS_E2M1) return decode_integers(word, uintBitsToFloat(group.y));
    uvec4 codes = uvec4(word) >> uvec4(0, 4, 8, 12) & 15u;
    return vec4(e2m1_values[codes.x], e2m1_values[codes.y], e2m1_values[codes.z], e2m1_values[codes.w]);
}

// A matrix of N by K weights, dense or quantized, in 16-byte chunks. The shader declares the inputs
// `weights` and `scales`, and the parameters `k` and `pitch`, which is in chunks.
#include "packed/codes.glsl"

const uint CHUNK = 128 / CODE_BITS;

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

// Moves the next eight weights to the start of a chunk, for a loop that is not unrolled.
void drop_eight(inout uvec4 chunk, inout uvec2 group) {
    chunk = CODE_BITS == 4 ? chunk.yzww : chunk.zwzw;
    if (HAS_FIFTH_BITS) group.y >>= 8;
}

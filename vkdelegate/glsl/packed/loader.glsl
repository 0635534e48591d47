// B for the tiled products when it holds codes, N by K. The scales start their binding.
// Fetching and decoding are apart, so that nothing waits for a load before its step comes.
#include "packed/codes.glsl"

INPUT(2, scales)

// Taken off the exponent of every E8M0 scale. The source's one value says how much.
int scale_shift;

// The words that hold `count` codes, then either a scale and a zero, or a scale's word and index.
uvec4 fetch_codes(uint index, uint count) {
    uvec2 codes = count * CODE_BITS == 64 ? b_pairs[index / 8] : uvec2(b_words[index / (32 / CODE_BITS)], 0);
    if (SCALE_GROUP == 0) return uvec4(codes, 0, 0);
    uint group = (index - p.b_offset) / max(SCALE_GROUP, 1);
    return uvec4(codes, HAS_ZEROS ? scales_pairs[group] : uvec2(scales_words[word_index(group, scales_type)], group));
}

float scale_of(uvec4 fetched) {
    if (SCALE_GROUP == 0) return 1;
    if (!IS_E2M1) return unpack_float(fetched.z, fetched.w, scales_type);
    return power_of_two(int(unpack_long(fetched.z, fetched.w, UINT8).x) - 127 - scale_shift);
}

vec4 decode_weights(uint word, uvec4 fetched) {
    return decode_quad(word, HAS_ZEROS ? uintBitsToFloat(fetched.w) : 0) * scale_of(fetched);
}

vec4 load_four_weights(uint index) {
    uvec4 fetched = fetch_codes(index, 4);
    return decode_weights(fetched.x >> index * CODE_BITS % 32, fetched);
}

uvec4 as_eight_halves(uvec4 fetched) {
    vec4 low = decode_weights(fetched.x, fetched), high = decode_weights(CODE_BITS == 8 ? fetched.y : fetched.x >> 16, fetched);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

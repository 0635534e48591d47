// B for the tiled products when it holds codes, N by K. The scales start their binding.
// Fetching and decoding are apart, so that nothing waits for a load before its step comes.
#include "packed/codes.glsl"

INPUT(2, scales)

// The source's one value is taken off the exponent of every E8M0 scale.
vec4 fetch_vector(uint row, uint column);
int scale_bias = E8M0_BIAS + (CHOOSES ? 0 : int(fetch_vector(0, 0).x));

// The words that hold a chunk's codes, then either a scale and a zero, or a scale's word and index.
// With fifth bits: the codes, their index among those of two groups, and the words of their group.
uvec4 fetch_codes(uint index) {
    uvec2 codes = CHUNK * CODE_BITS == 64 ? b_pairs[index / 8] : uvec2(b_words[index / (32 / CODE_BITS)], 0);
    if (SCALE_GROUP == 0) return uvec4(codes, 0, 0);
    uint group = (index - p.b_offset) / max(SCALE_GROUP, 1);
    if (HAS_FIFTH_BITS) {
        uint word = fields_word(group);
        return uvec4(codes.x, (index - p.b_offset) % 64, scales_words[word], scales_words[word + 1]);
    }
    return uvec4(codes, HAS_ZEROS ? scales_pairs[group] : uvec2(scales_words[word_index(group, scales_type)], group));
}

int exponent_of(uvec4 fetched) { return int(unpack_long(fetched.z, fetched.w, UINT8).x) - scale_bias; }

// Four weights, from the chunk's `first` on, whose codes are at the low end of `word`.
vec4 decode_weights(uint word, uvec4 fetched, uint first) {
    if (IS_E2M1) return decode_e2m1(word) * power_of_two(exponent_of(fetched));
    vec4 values = decode_integers(word, HAS_ZEROS ? uintBitsToFloat(fetched.w) : 0);
    if (HAS_FIFTH_BITS) {
        uvec2 fields = split_fields(fetched.zw, fetched.y / 32);
        return with_fifth_bits(values, fields.y >> fetched.y % 32 + first) * uintBitsToFloat(fields.x);
    }
    return SCALE_GROUP == 0 ? values : values * unpack_float(fetched.z, fetched.w, scales_type);
}

#ifdef SUBGROUPS  // the cooperative kernel, whose chunks are eight halves

Chunk b_chunk(uint index) { return fetch_codes(index * CHUNK); }

// decode_e2m1 for two halves at a time. They start at a quarter of their size.
Chunk e2m1_halves(uvec4 fetched) {
    uint scales = uint(clamp(exponent_of(fetched) + 2 + 15, 0, 30)) * 0x04000400u;
    Chunk halves;
    [[unroll]] for (int i = 0; i < 4; i++) {
        uint spread = bitfieldExtract(fetched.x, 8 * i, 8) * 0x200200u;
        f16vec2 sizes = unpackFloat2x16(spread & 0x0E000E00u | 0x30003000u);
        sizes = min(sizes, fma(sizes, f16vec2(2), f16vec2(-0.25)));
        halves[i] = packFloat2x16(sizes * unpackFloat2x16(spread << 3 & 0x80008000u | scales));
    }
    return halves;
}

Chunk b_decoded(Chunk fetched) {
    if (IS_E2M1) return e2m1_halves(fetched);
    vec4 low = decode_weights(fetched.x, fetched, 0);
    vec4 high = decode_weights(CODE_BITS == 8 ? fetched.y : fetched.x >> 16, fetched, 4);
    return Chunk(pack_factors(low.xy), pack_factors(low.zw), pack_factors(high.xy), pack_factors(high.zw));
}

#else

// The codes take less than a word, which leaves room for their index.
Chunk b_chunk(uint index) {
    uvec4 fetched = fetch_codes(index * CHUNK);
    return HAS_FIFTH_BITS ? fetched : Chunk(fetched.x, index * CHUNK, fetched.zw);
}

vec4 b_decoded(Chunk fetched) { return decode_weights(fetched.x >> fetched.y * CODE_BITS % 32, fetched, 0); }

#endif

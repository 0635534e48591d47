// Decodes quantized weights. A weight is (code - zero) * scale, and a group shares the last two.

const uint FLOAT4_E2M1 = 10;
layout(constant_id = 85) const uint FORMAT = INT4;
// How many codes share a scale, or 0 if the caller does the scaling.
layout(constant_id = 86) const uint SCALE_GROUP = 0;
// Each scale is then followed by its zero, both in float32.
layout(constant_id = 87) const bool HAS_ZEROS = false;

// Each group of 32 int4 codes then has three 16-bit fields in the place of its scale: two with a bit
// for each code, which adds a half to it, and the scale as a bfloat16.
layout(constant_id = 84) const bool HAS_FIFTH_BITS = false;

const bool IS_E2M1 = FORMAT == FLOAT4_E2M1;
const uint CODE_BITS = FORMAT == FLOAT32 ? 32 : FORMAT <= BFLOAT16 ? 16 : FORMAT >= INT4 ? 4 : 8;
const int E8M0_BIAS = 127;

// On Metal, each `precise` operation is a call that cannot be optimized.
layout(constant_id = 123) const bool PRECISE_IS_SLOW = false;

vec4 convert_integers(uint word) {
    uint bits = FORMAT == INT4 ? 4 : 8;
    uvec4 at_top = uvec4(word) << 32 - bits * uvec4(1, 2, 3, 4);
    return FORMAT == UINT8 ? vec4(at_top >> 32 - bits) : vec4(ivec4(at_top) >> 32 - bits);
}

// The four integers at the low end of a word, less `zero`. Converting is slow, so each one becomes
// the last digits of a large float, which is then subtracted.
vec4 decode_integers(uint word, float zero) {
    if (PRECISE_IS_SLOW) return convert_integers(word) - zero;
    uvec4 fields = FORMAT == INT4 ? uvec4(word) & uvec4(0xF, 0xF0, 0xF00, 0xF000)
                                  : uvec4(word, word, word >> 16, word >> 16) & uvec4(0xFF, 0xFF00, 0xFF, 0xFF00);
    uvec4 origins = FORMAT == INT4 ? uvec4(0x4B000008, 0x49000080, 0x47000800, 0x45008000)
                  : FORMAT == INT8 ? uvec4(0x4B000080, 0x47008000, 0x4B000080, 0x47008000)
                                   : uvec4(0x4B000000, 0x47000000, 0x4B000000, 0x47000000);
    precise vec4 values = uintBitsToFloat(fields ^ origins) - (uintBitsToFloat(origins) + zero);
    return values;
}

// The first of the two words that hold those fields.
uint fields_word(uint group) { return group * 3 / 2; }

// The scale, as a float's bits, and the fifth bits.
uvec2 split_fields(uvec2 words, uint group) {
    return group % 2 == 0 ? uvec2(words.y << 16, words.x) : uvec2(words.y & 0xFFFF0000u, words.x >> 16 | words.y << 16);
}

// Adds the four fifth bits at the low end of a word. Bit 30 alone makes the float 2.
vec4 with_fifth_bits(vec4 codes, uint word) {
    return fma(uintBitsToFloat(uvec4(word) << uvec4(30, 29, 28, 27) & 0x40000000u), vec4(0.25), codes);
}

// Read as normal floats, the codes for 0 and 0.5 give 0.5 and 0.75. The minimum mends just those.
vec4 decode_e2m1(uint word) {
    uvec4 codes = uvec4(word) >> uvec4(0, 4, 8, 12);
    vec4 sizes = uintBitsToFloat(((codes & 7u) << 22) + 0x3F000000u);
    return uintBitsToFloat(floatBitsToUint(min(sizes, 2 * sizes - 1)) | (codes & 8u) << 28);
}

float power_of_two(int exponent) { return intBitsToFloat(clamp(exponent + 127, 0, 254) << 23); }

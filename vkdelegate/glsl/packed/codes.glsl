// Decodes quantized weights. A weight is (code - zero) * scale, and a group shares the last two.

const uint FLOAT4_E2M1 = 10;
layout(constant_id = 70) const uint FORMAT = INT4;
// How many codes share a scale, or 0 if the caller does the scaling.
layout(constant_id = 71) const uint SCALE_GROUP = 0;
// Each scale is then followed by its zero, both in float32.
layout(constant_id = 72) const bool HAS_ZEROS = false;

const bool IS_E2M1 = FORMAT == FLOAT4_E2M1;
const uint CODE_BITS = FORMAT == FLOAT32 ? 32 : FORMAT <= BFLOAT16 ? 16 : FORMAT >= INT4 ? 4 : 8;

// Looking a code up takes half the instructions that working it out does.
shared float e2m1_values[16];

// The whole workgroup must call this before it decodes anything.
void prepare_codes() {
    if (!IS_E2M1) return;
    for (uint code = invocation_index(); code < 16; code += GROUP_SIZE) {
        uint size = code & 7u, bits = size < 2 ? size * 0x3F000000u : 0x3F000000u + (size << 22);
        e2m1_values[code] = uintBitsToFloat(bits | code >> 3 << 31);
    }
    barrier();
}

// The four codes at the low end of a word, less `zero`. Converting integers is slow, so each one
// becomes the last digits of a large float, which is then subtracted.
vec4 decode_quad(uint word, float zero) {
    if (IS_E2M1) {
        uvec4 codes = uvec4(word) >> uvec4(0, 4, 8, 12) & 15u;
        return vec4(e2m1_values[codes.x], e2m1_values[codes.y], e2m1_values[codes.z], e2m1_values[codes.w]);
    }
    uvec4 fields = FORMAT == INT4 ? uvec4(word) & uvec4(0xF, 0xF0, 0xF00, 0xF000)
                                  : uvec4(word, word, word >> 16, word >> 16) & uvec4(0xFF, 0xFF00, 0xFF, 0xFF00);
    uvec4 origins = FORMAT == INT4 ? uvec4(0x4B000008, 0x49000080, 0x47000800, 0x45008000)
                  : FORMAT == INT8 ? uvec4(0x4B000080, 0x47008000, 0x4B000080, 0x47008000)
                                   : uvec4(0x4B000000, 0x47000000, 0x4B000000, 0x47000000);
    precise vec4 values = uintBitsToFloat(fields ^ origins) - (uintBitsToFloat(origins) + zero);
    return values;
}

float power_of_two(int exponent) { return intBitsToFloat(clamp(exponent + 127, 0, 254) << 23); }

// Element types, packed into 32-bit words so that no device needs 8-, 16- or 64-bit support.

// The numbers of format/dtypes.py.
const uint FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2, INT64 = 3, INT32 = 4, INT16 = 5, INT8 = 6;
const uint UINT8 = 7, BOOL = 8, INT4 = 9;

// A 64-bit integer in two's complement, the low word first.
#define Long uvec2

Long long_of(int value) { return Long(value, value >> 31); }
Long long_of(bool value) { return Long(value ? 1u : 0u, 0u); }

// For the types that fit in a word.
uint bits_of(uint type) {
    if (type == FLOAT32 || type == INT32) return 32;
    if (type == FLOAT16 || type == BFLOAT16 || type == INT16) return 16;
    return type == INT4 ? 4 : 8;
}

uint word_index(uint index, uint type) { return index / (32 / bits_of(type)); }
int bit_index(uint index, uint type) { return int(index * bits_of(type) % 32); }

vec2 unpack_pair(uint word, uint type) {
    return type == FLOAT16 ? unpack_halves(word) : uintBitsToFloat(uvec2(word << 16, word & 0xFFFF0000u));
}

uint bfloat16_bits(float x) {
    uint bits = floatBitsToUint(x);
    return is_nan(x) ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
}

uint pack_pair(vec2 pair, uint type) {
    return type == FLOAT16 ? pack_halves(pair) : bfloat16_bits(pair.x) | bfloat16_bits(pair.y) << 16;
}

float unpack_float(uint word, uint index, uint type) {
    return type == FLOAT32 ? uintBitsToFloat(word) : unpack_pair(word >> bit_index(index, type), type).x;
}

Long unpack_long(uint word, uint index, uint type) {
    int start = bit_index(index, type), bits = int(bits_of(type));
    if (type == INT32) return long_of(int(word));
    if (type == UINT8 || type == BOOL) return Long(bitfieldExtract(word, start, bits), 0u);
    return long_of(bitfieldExtract(int(word), start, bits));
}

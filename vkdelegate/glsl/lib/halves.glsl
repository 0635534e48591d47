// Pairs of float16 in a word. The built-in conversions may round either way, drop subnormal halves,
// and make anything of infinity, so they serve only where the driver is known to do better.
layout(constant_id = 121) const bool PACKS_HALVES_EXACTLY = false;
layout(constant_id = 122) const bool UNPACKS_HALVES_EXACTLY = false;

const uint LEAST_NORMAL_HALF = 0x38800000u, HALF_OVERFLOW = 0x477FF000u, HALF_REBIAS = 112u << 23;
const float HALF_STEPS = 16777216.0;  // subnormal ones, in 1

// A float's bits, rounded to the nearest even at a half's eleven digits.
uint with_half_digits(uint bits) { return (bits + 0xFFFu + (bits >> 13 & 1u)) & 0xFFFFE000u; }

uint half_bits(float x) {
    uint size = floatBitsToUint(x) & 0x7FFFFFFFu;
    uint subnormal = uint(roundEven(uintBitsToFloat(min(size, LEAST_NORMAL_HALF)) * HALF_STEPS));
    uint normal = with_half_digits(min(size, HALF_OVERFLOW)) - HALF_REBIAS >> 13;
    return (size < LEAST_NORMAL_HALF ? subnormal : is_nan(x) ? 0x7E00u : normal) | floatBitsToUint(x) >> 16 & 0x8000u;
}

float half_value(uint bits) {
    uint size = bits & 0x7FFFu;
    uint normal = (size << 13) + (size < 0x7C00u ? HALF_REBIAS : 2 * HALF_REBIAS);
    return uintBitsToFloat((size < 0x400u ? floatBitsToUint(size * (1 / HALF_STEPS)) : normal) | (bits & 0x8000u) << 16);
}

uint pack_halves(vec2 pair) {
    if (PACKS_HALVES_EXACTLY) return packHalf2x16(pair);
    return half_bits(pair.x) | half_bits(pair.y) << 16;
}

vec2 unpack_halves(uint word) {
    if (UNPACKS_HALVES_EXACTLY) return unpackHalf2x16(word);
    return vec2(half_value(word), half_value(word >> 16));
}

// For the inner loop of a product, at half the cost. It is exact for every normal half, and
// leaves the others to the device, as multiplying them does.
uint pack_factors(vec2 pair) {
    if (PACKS_HALVES_EXACTLY) return packHalf2x16(pair);
    uvec2 bits = floatBitsToUint(pair);
    vec2 rounded = uintBitsToFloat(uvec2(with_half_digits(bits.x), with_half_digits(bits.y)));
    return packHalf2x16(vec2(keeping_nan(pair.x, rounded.x), keeping_nan(pair.y, rounded.y)));
}

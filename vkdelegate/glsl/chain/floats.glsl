// Floating-point functions for chains. NaN and infinity behave as in PyTorch.

// Comparing with zero cannot tell its sign, and a device may take a subnormal for zero.
bool has_sign(float x) { return floatBitsToInt(x) < 0; }
bool is_zero(float x) { return floatBitsToUint(x) << 1 == 0; }
bool is_finite(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) < 0x7F800000u; }
bool is_below_zero(float x) { return has_sign(x) && !is_zero(x); }
bool are_ordered(float a, float b) { return !is_nan(a) && !is_nan(b); }
bool are_equal(float a, float b) { return are_ordered(a, b) && (KEEPS_INFINITIES ? a == b : rank_of(a) == rank_of(b)); }

Long float_equal(float a, float b) { return long_of(are_equal(a, b)); }
Long float_not_equal(float a, float b) { return long_of(!are_equal(a, b)); }
Long float_less(float a, float b) { return long_of(are_ordered(a, b) && is_below(a, b)); }
Long float_less_equal(float a, float b) { return long_of(are_ordered(a, b) && !is_below(b, a)); }
float float_where(Long condition, float a, float b) { return condition.x != 0 ? a : b; }
float float_minimum(float a, float b) { return are_ordered(a, b) ? lesser_of(a, b) : NOT_A_NUMBER; }
float float_maximum(float a, float b) { return are_ordered(a, b) ? greater_of(a, b) : NOT_A_NUMBER; }

float float_add(float a, float b) { return a + b; }
float float_subtract(float a, float b) { return a - b; }
float float_multiply(float a, float b) { return a * b; }
float float_divide(float a, float b) { return a / b; }
float float_negate(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ 0x80000000u); }
float float_abs(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0x7FFFFFFFu); }
float float_sign(float x) { return is_nan(x) || is_zero(x) ? 0.0 : has_sign(x) ? -1.0 : 1.0; }
float float_rsqrt(float x) { return inversesqrt(x); }

float float_copysign(float size, float signed) {
    return uintBitsToFloat(floatBitsToUint(size) & 0x7FFFFFFFu | floatBitsToUint(signed) & 0x80000000u);
}

Long float_isnan(float x) { return long_of(is_nan(x)); }
Long float_isinf(float x) { return long_of(is_infinite(x)); }
Long float_signbit(float x) { return long_of(has_sign(x)); }

// An int32 that sorts as PyTorch sorts floats: the zeros are equal, and NaN comes last.
Long float_sort_key(float x) { return long_of(is_nan(x) ? 0x7FFFFFFF : rank_of(x)); }

float float_floor(float x) { return floor(x); }
float float_ceil(float x) { return ceil(x); }
float float_trunc(float x) { return trunc(x); }
float float_round(float x) { return roundEven(x); }

Long float_to_long(float x) {
    if (abs(x) < 2147483648.0 && !is_nan(x)) return long_of(int(x));
    uint bits = floatBitsToUint(x), digits = bits & 0x7FFFFFu | 0x800000u;
    int shift = int(bits >> 23 & 0xFFu) - 150;
    if (shift >= 40) return Long(0, 0x80000000u);  // out of range: what x86 gives
    Long size = shift >= 32 ? Long(0, digits << (shift - 32)) : Long(digits << shift, digits >> (32 - shift));
    return x < 0 ? long_negate(size) : size;
}

// Not by packing and unpacking, which NVIDIA's compiler takes to cancel out.
float float_round_to_float16(float x) {
    uint bits = floatBitsToUint(x) & 0x7FFFFFFFu;
    uint subnormal = floatBitsToUint(roundEven(abs(x) * HALF_STEPS) * (1 / HALF_STEPS));
    uint finite = bits < LEAST_NORMAL_HALF ? subnormal : with_half_digits(bits);
    uint beyond = bits > 0x7F800000u ? 0x7FC00000u : 0x7F800000u;
    return float_copysign(uintBitsToFloat(bits < HALF_OVERFLOW ? finite : beyond), x);
}

float float_round_to_bfloat16(float x) { return uintBitsToFloat(bfloat16_bits(x) << 16); }

Long float_to_bits(float x) { return long_of(floatBitsToInt(x)); }
float long_from_bits(Long bits) { return uintBitsToFloat(bits.x); }

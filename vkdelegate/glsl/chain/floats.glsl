// Floating-point functions for chains. NaN and infinity behave as in PyTorch.

bool are_ordered(float a, float b) { return !is_nan(a) && !is_nan(b); }

Long float_equal(float a, float b) { return long_of(are_ordered(a, b) && a == b); }
Long float_not_equal(float a, float b) { return long_of(!are_ordered(a, b) || a != b); }
Long float_less(float a, float b) { return long_of(are_ordered(a, b) && a < b); }
Long float_less_equal(float a, float b) { return long_of(are_ordered(a, b) && a <= b); }
float float_where(Long condition, float a, float b) { return condition.x != 0 ? a : b; }
float float_minimum(float a, float b) { return are_ordered(a, b) ? min(a, b) : NOT_A_NUMBER; }
float float_maximum(float a, float b) { return are_ordered(a, b) ? max(a, b) : NOT_A_NUMBER; }

float float_add(float a, float b) { return a + b; }
float float_subtract(float a, float b) { return a - b; }
float float_multiply(float a, float b) { return a * b; }
float float_divide(float a, float b) { return a / b; }
float float_negate(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ 0x80000000u); }
float float_rsqrt(float x) { return inversesqrt(x); }

Long float_to_long(float x) {
    if (abs(x) < 2147483648.0 && !is_nan(x)) return long_of(int(x));
    uint bits = floatBitsToUint(x), digits = bits & 0x7FFFFFu | 0x800000u;
    int shift = int(bits >> 23 & 0xFFu) - 150;
    if (shift >= 40) return Long(0, 0x80000000u);  // out of range: what x86 gives
    Long size = shift >= 32 ? Long(0, digits << (shift - 32)) : Long(digits << shift, digits >> (32 - shift));
    return x < 0 ? long_negate(size) : size;
}

// Done by hand, because a device may round toward zero when it packs halves.
float float_round_to_float16(float x) {
    if (is_nan(x)) return x;
    uint bits = floatBitsToUint(abs(x));
    float rounded = uintBitsToFloat((bits + 0xFFFu + (bits >> 13 & 1u)) & 0xFFFFE000u);
    if (abs(x) < 6.103515625e-5) rounded = roundEven(abs(x) * 16777216.0) * 5.9604644775390625e-8;
    if (abs(x) >= 65520.0) rounded = INFINITY;
    return uintBitsToFloat(floatBitsToUint(rounded) | floatBitsToUint(x) & 0x80000000u);
}

float float_round_to_bfloat16(float x) { return uintBitsToFloat(bfloat16_bits(x) << 16); }

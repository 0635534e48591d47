// Integer functions for chains, exact in 64 bits. Booleans are 0 and 1.

bool is_negative(Long a) { return int(a.y) < 0; }
bool is_less(Long a, Long b) { return int(a.y) < int(b.y) || (a.y == b.y && a.x < b.x); }

Long long_equal(Long a, Long b) { return long_of(a == b); }
Long long_not_equal(Long a, Long b) { return long_of(a != b); }
Long long_less(Long a, Long b) { return long_of(is_less(a, b)); }
Long long_less_equal(Long a, Long b) { return long_of(!is_less(b, a)); }
Long long_where(Long condition, Long a, Long b) { return condition.x != 0 ? a : b; }
Long long_minimum(Long a, Long b) { return is_less(b, a) ? b : a; }
Long long_maximum(Long a, Long b) { return is_less(a, b) ? b : a; }
Long long_and(Long a, Long b) { return a & b; }
Long long_or(Long a, Long b) { return a | b; }
Long long_xor(Long a, Long b) { return a ^ b; }

// A count that is negative or too large shifts every bit out, as in PyTorch.
Long long_shift_left(Long a, Long count) {
    if (count.y != 0 || count.x > 63) return Long(0);
    uint n = count.x & 31;
    return count.x < 32 ? Long(a.x << n, a.y << n | a.x >> 1 >> (31 - n)) : Long(0, a.x << n);
}

Long long_shift_right(Long a, Long count) {
    uint bits = count.y != 0 ? 63 : min(count.x, 63), n = bits & 31;
    int high = int(a.y) >> n;
    return bits < 32 ? Long(a.x >> n | a.y << 1 << (31 - n), high) : long_of(high);
}

Long long_add(Long a, Long b) {
    uint low = a.x + b.x;
    return Long(low, a.y + b.y + uint(low < a.x));
}

Long long_subtract(Long a, Long b) { return Long(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
Long long_negate(Long a) { return long_subtract(Long(0), a); }
Long long_abs(Long a) { return is_negative(a) ? long_negate(a) : a; }
Long long_sign(Long a) { return is_negative(a) ? Long(~0u) : long_of(a != Long(0)); }

Long long_multiply(Long a, Long b) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return Long(a.x * b.x, high + a.x * b.y + a.y * b.x);
}

// A negative power is a fraction, which truncates to 0, unless the base is 1 or -1.
Long long_pow(Long base, Long exponent) {
    Long power = long_of(!is_negative(exponent) || long_abs(base) == Long(1, 0));
    [[dont_unroll]] for (; exponent != Long(0); exponent = exponent >> 1 | Long(exponent.y << 31, 0)) {
        if ((exponent.x & 1) != 0) power = long_multiply(power, base);
        base = long_multiply(base, base);
    }
    return power;
}

// The quotient and the remainder of two magnitudes. Dividing by zero gives nonsense, not a fault.
uvec4 divide_magnitudes(Long a, Long b) {
    if ((a.y | b.y) == 0) return uvec4(a.x / max(b.x, 1), 0, a.x % max(b.x, 1), 0);
    Long rest = Long(0);
    [[dont_unroll]] for (uint bit = 0; bit < 64; bit++) {
        rest = rest << 1 | Long(a.y, rest.x) >> 31;
        a = a << 1 | Long(0, a.x >> 31);
        if (rest.y > b.y || (rest.y == b.y && rest.x >= b.x)) {
            rest = long_subtract(rest, b);
            a.x |= 1;
        }
    }
    return uvec4(a, rest);
}

Long long_floor_divide(Long a, Long b) {
    uvec4 parts = divide_magnitudes(long_abs(a), long_abs(b));
    if (is_negative(a) == is_negative(b)) return parts.xy;
    return parts.zw == Long(0) ? long_negate(parts.xy) : ~parts.xy;
}

Long long_remainder(Long a, Long b) { return long_subtract(a, long_multiply(long_floor_divide(a, b), b)); }

Long long_trunc_divide(Long a, Long b) {
    Long size = divide_magnitudes(long_abs(a), long_abs(b)).xy;
    return is_negative(a) == is_negative(b) ? size : long_negate(size);
}

Long long_fmod(Long a, Long b) { return long_subtract(a, long_multiply(long_trunc_divide(a, b), b)); }

Long long_wrap_to_int32(Long a) { return long_of(int(a.x)); }
Long long_wrap_to_int16(Long a) { return long_of(bitfieldExtract(int(a.x), 0, 16)); }
Long long_wrap_to_int8(Long a) { return long_of(bitfieldExtract(int(a.x), 0, 8)); }
Long long_wrap_to_uint8(Long a) { return Long(a.x & 0xFFu, 0); }

float long_as_bfloat16(Long bits) { return uintBitsToFloat(bits.x << 16); }

float long_to_float(Long a) {
    if (a == long_of(int(a.x))) return float(int(a.x));
    Long size = long_abs(a);
    // The top 31 bits, with the rest folded into the last so that rounding happens once.
    int dropped = findMSB(size.y) + 2;
    uint top = dropped >= 32 ? size.y >> (dropped - 32) : size.y << (32 - dropped) | size.x >> dropped;
    uint rest = dropped >= 32 ? size.x | size.y & uint(dropped - 32) : size.x << (32 - dropped);
    return ldexp(float(int(top | uint(rest != 0))), dropped) * (is_negative(a) ? -1.0 : 1.0);
}

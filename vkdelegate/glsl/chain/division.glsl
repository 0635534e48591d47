// Quotients, roots and remainders that are exact where the true result is a float. A device's own
// may be 2.5 ulp off, so that 6 / 3 would truncate to 1.

// For an exponent within ±252. ldexp() is undefined when it overflows.
float times_power_of_two(float x, int exponent) {
    vec2 factors = intBitsToFloat(ivec2(exponent >> 1, exponent + 1 >> 1) + 127 << 23);
    precise float halfway = x * factors.x, scaled = halfway * factors.y;
    return scaled;
}

float float_ldexp(float x, Long exponent) { return times_power_of_two(x, int(exponent.x)); }

// The product of two of these is exact.
float leading_12_bits(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0xFFFFF000u); }

// `target - a * b` for a product near the target. fma() would do, but need not be fused.
float residual(float target, float a, float b) {
    float a_high = leading_12_bits(a), b_high = leading_12_bits(b);
    precise float a_low = a - a_high, b_low = b - b_high;
    precise float rest = target - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low;
    return rest;
}

float corrected(float estimate, float correction) {
    precise float sum = estimate + correction;
    return is_finite(correction) && !is_zero(estimate) ? sum : estimate;
}

float float_true_divide(float a, float b) {
    // A device may divide through the reciprocal, which underflows for the largest divisors.
    precise vec2 pair = vec2(a, b) * (abs(b) > 8e37 ? 0.25 : 1.0);
    precise float estimate = pair.x / pair.y;
    return corrected(estimate, residual(pair.x, estimate, pair.y) / pair.y);
}

float float_sqrt(float x) {
    float estimate = sqrt(x);
    return is_below_zero(x) ? NOT_A_NUMBER : corrected(estimate, residual(x, estimate, estimate) * 0.5 / estimate);
}

// Scaled so that the squares neither overflow nor vanish.
float float_hypot(float a, float b) {
    if (is_infinite(a) || is_infinite(b)) return INFINITY;
    float larger = max(abs(a), abs(b)), scale = larger > 1e18 ? exp2(-70.0) : larger < 1e-15 ? exp2(80.0) : 1;
    precise vec2 sides = vec2(a, b) * scale;
    return float_sqrt(dot(sides, sides)) / scale;
}

// The size of `x` is its significand times 2 ** (its biased exponent - 150).
int biased_exponent(float x) { return max(floatBitsToInt(x) >> 23 & 0xFF, 1); }
uint significand(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) - (biased_exponent(x) - 1 << 23); }

// Long division of the significands, a byte at a time.
float float_fmod(float a, float b) {
    if (!is_finite(a) || is_nan(b) || is_zero(b)) return NOT_A_NUMBER;
    if (floatBitsToUint(a) << 1 < floatBitsToUint(b) << 1) return a;
    uint divisor = significand(b), rest = significand(a) % divisor;
    [[dont_unroll]] for (int gap = biased_exponent(a) - biased_exponent(b); gap > 0; gap -= 8) {
        rest = (rest << min(gap, 8)) % divisor;
    }
    return float_copysign(times_power_of_two(float(rest), biased_exponent(b) - 150), a);
}

bool opposes(float rest, float divisor) { return !is_zero(rest) && has_sign(rest) != has_sign(divisor); }

float float_remainder(float a, float b) {
    float rest = float_fmod(a, b);
    return opposes(rest, b) ? rest + b : rest;
}

float float_floor_divide(float a, float b) {
    float rest = float_fmod(a, b);
    precise float multiple = is_zero(b) ? a : a - rest;
    float quotient = float_true_divide(multiple, b);
    if (is_zero(b)) return quotient;
    precise float lowered = quotient - float(opposes(rest, b)), whole = floor(lowered);
    precise float nearest = whole + float(lowered - whole > 0.5);
    return float_copysign(nearest, uintBitsToFloat(floatBitsToUint(a) ^ floatBitsToUint(b)));
}

float float_trunc_divide(float a, float b) { return trunc(float_true_divide(a, b)); }

// Exponentials, logarithms and what is built on them, to a few ulp. GLSL's exp() loses precision
// as its argument grows, log() has only an absolute bound near 1, and pow() inherits both faults.

const float LOG2_E = 1.44269504, LN_2 = 0.693147181;
// Two parts of ln 2. The first is short enough for its product with an exponent to be exact.
const float LN_2_HIGH = 0.693359375, LN_2_LOW = -2.12194440e-4;

// For an argument within ±0.5.
float small_expm1(float x) {
    float series = 1 / 120.0 + x * (1 / 720.0 + x * (1 / 5040.0 + x * (1 / 40320.0)));
    return x + x * x * (0.5 + x * (1 / 6.0 + x * (1 / 24.0 + x * series)));
}

float float_exp(float x) {
    float bounded = clamp(tamed(x, 105), -105.0, 89.0), twos = roundEven(bounded * LOG2_E);
    precise float rest = bounded - twos * LN_2_HIGH - twos * LN_2_LOW;
    return is_nan(x) ? x : times_power_of_two(1 + small_expm1(rest), int(twos));
}

float float_expm1(float x) { return abs(x) < 0.5 ? float_copysign(small_expm1(x), x) : float_exp(x) - 1; }

// Splits a positive number into m * 2 ** e, with m near 1. Gives e and ln m.
vec2 split_logarithm(float x) {
    int bits = floatBitsToInt(float(significand(x))), twos = bits - floatBitsToInt(sqrt(0.5)) >> 23;
    precise float f = intBitsToFloat(bits - (twos << 23)) - 1;
    float s = f / (2 + f), z = s * s;
    float tail = z * (2 / 3.0 + z * (2 / 5.0 + z * (2 / 7.0 + z * (2 / 9.0))));
    return vec2(twos + biased_exponent(x) - 150, f - s * (f - tail));
}

// In the base where log 2 is `high + low` and log e is `scale`.
float logarithm(float x, float high, float low, float scale) {
    vec2 parts = split_logarithm(x);
    precise float sum = parts.x * high + (parts.x * low + parts.y * scale);
    return is_zero(x) ? MINUS_INFINITY : has_sign(x) ? NOT_A_NUMBER : is_finite(x) ? sum : x;
}

float float_log(float x) { return logarithm(x, LN_2_HIGH, LN_2_LOW, 1); }
float float_log2(float x) { return logarithm(x, 1, 0, LOG2_E); }
float float_log10(float x) { return logarithm(x, 0.30078125, 2.48745664e-4, 0.434294482); }

float float_log1p(float x) {
    precise float sum = 1 + x, lost = x - (sum - 1);
    return sum == 1 && !is_nan(x) ? x : corrected(float_log(sum), lost / sum);
}

// Exact wherever the result is a float.
float power_by_squaring(float base, int exponent) {
    float power = 1;
    [[unroll]] for (int bit = 0; bit < 5; bit++, base *= base) {
        if ((abs(exponent) >> bit & 1) != 0) power *= base;
    }
    return exponent < 0 ? float_true_divide(1, power) : power;
}

float power_of_positive(float base, float exponent) {
    vec2 parts = split_logarithm(base);
    float high = leading_12_bits(exponent);
    // The bulk of exponent * log2(base) is exact, so that large results stay accurate.
    precise float bulk = high * parts.x, rest = (exponent - high) * parts.x + exponent * parts.y * LOG2_E;
    precise float twos = roundEven(clamp(bulk + rest, -200.0, 200.0)), fraction = bulk - twos + rest;
    return times_power_of_two(1 + small_expm1(clamp(fraction * LN_2, -0.5, 0.5)), int(twos));
}

float float_pow(float base, float exponent) {
    if (is_zero(exponent) || floatBitsToUint(base) == floatBitsToUint(1.0)) return 1;
    if (!are_ordered(base, exponent)) return NOT_A_NUMBER;
    bool is_whole = trunc(exponent) == exponent, is_limit = is_zero(base) || is_infinite(base);
    if (is_whole && abs(exponent) < 32) return power_by_squaring(base, int(exponent));
    if (has_sign(base) && !is_whole && !is_limit) return NOT_A_NUMBER;
    float size = power_of_positive(abs(base), clamp(exponent, -1e30, 1e30));
    if (is_limit) size = is_zero(base) == has_sign(exponent) ? INFINITY : 0;
    bool is_odd = is_whole && trunc(exponent * 0.5) != exponent * 0.5;
    return is_odd ? float_copysign(size, base) : size;
}

float float_exp2(float x) { return is_nan(x) ? x : power_of_positive(2, clamp(x, -200.0, 200.0)); }

// e ** x / 2, which is finite a little further than e ** x.
float half_exp(float x) {
    float root = float_exp(0.5 * x);
    precise float product = 0.5 * root * root;
    return product;
}

float float_cosh(float x) {
    float larger = half_exp(abs(x));
    return larger + 0.25 / larger;
}

float float_sinh(float x) {
    float z = x * x, larger = half_exp(abs(x));
    float series = x + x * z * (1 / 6.0 + z * (1 / 120.0 + z * (1 / 5040.0 + z * (1 / 362880.0))));
    return float_copysign(z < 1 ? series : larger - 0.25 / larger, x);
}

// The polynomials from here on are minimax fits, good to float32's rounding.
float float_tanh(float x) {
    float z = x * x;
    float series = -0.333332837 + z * (0.133314908 + z * (-0.0537434779 + z * (0.0206505191 - z * 0.00571696507)));
    float size = abs(x) < 0.625 ? x + x * z * series : 1 - 2 / (exp2(2 * LOG2_E * abs(tamed(x, 10))) + 1);
    return keeping_nan(x, float_copysign(size, x));
}

float float_asinh(float x) {
    float size = abs(x);
    bool is_huge = size > 1e9;  // its square may overflow, and adding 1 changes nothing
    float excess = is_huge ? size : size + x * x / (1 + sqrt(1 + x * x));
    return float_copysign(float_log1p(excess) + (is_huge ? LN_2 : 0), x);
}

float float_acosh(float x) {
    precise float above = x - 1;
    bool is_huge = x > 1e9;
    float excess = is_huge ? x : above + sqrt(above * (x + 1));
    return x < 1 ? NOT_A_NUMBER : float_log1p(excess) + (is_huge ? LN_2 : 0);
}

float float_atanh(float x) {
    float size = abs(x);
    return size > 1 ? NOT_A_NUMBER : float_copysign(0.5 * float_log1p(2 * size / (1 - size)), x);
}

float float_erfc(float x) {
    float size = min(abs(x), 11.0), t = 1 / (1 + 0.5 * size), u = 0.5 * size * t;
    float series = -0.0534381792 + u * (-0.0882546976 + u * (0.116625972 + u * (-0.0138275186 - u * 0.0119781615)));
    series = 1 + u * (-1.2567544 + u * (0.486352265 + u * (0.21339108 + u * (-0.110051155 + u * series))));
    precise float square = size * size;
    float tail = t * series * (1 + residual(square, size, size)) * float_exp(-square);
    return is_nan(x) ? x : has_sign(x) ? 2 - tail : tail;
}

// The probability that a standard normal variable is above `size`, within 2e-8.
float normal_tail(float size) {
    float a = min(size, 16.0);
    float series = -0.000191705083 + a * (-0.00016129321 + a * (3.37376878e-5 - a * 2.3349387e-6));
    return exp2(-1 + a * (-1.151106 + a * (-0.459198266 + a * (-0.0525336154 + a * (0.00712686731 + a * series)))));
}

float float_erf(float x) {
    float z = x * x;
    float series = -0.026854435 + z * (0.00518951798 + z * (-0.000802069844 + z * 7.88866746e-5));
    series = x * (1.12837911 + z * (-0.37612626 + z * (0.112835996 + z * series)));
    return abs(x) < 1 || is_nan(x) ? series : float_copysign(1 - 2 * normal_tail(sqrt(2.0) * abs(tamed(x, 16))), x);
}

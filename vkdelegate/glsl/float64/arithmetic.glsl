// Floating point in integers, with 64 digits. Digits that are lost leave a 1 in the last place, so
// that rounding a sum, product or quotient to float64 gives the bits of IEEE 754.

// The value is digits * 2 ** (exponent - 63). The top digit is 1, except in zero.
struct Real {
    uvec2 digits;
    int exponent;
    bool is_minus;
};

const int ENDLESS = 1 << 20;  // the exponent of infinity, and minus that of zero
const uvec2 TOP = uvec2(0, 0x80000000u);
const Real ONE = Real(TOP, 0, false), TWO = Real(TOP, 1, false);

bool is_invalid = false;  // the invocation's result is NaN

Real zero(bool is_minus) { return Real(uvec2(0), -ENDLESS, is_minus); }
Real endless(bool is_minus) { return Real(TOP, ENDLESS, is_minus); }
bool is_nothing(Real x) { return x.digits.y == 0; }
bool is_endless(Real x) { return x.exponent > ENDLESS / 2; }

Real signed_as(Real x, bool is_minus) { return Real(x.digits, x.exponent, is_minus); }
Real negated(Real x) { return signed_as(x, !x.is_minus); }
Real scaled(Real x, int power) { return Real(x.digits, x.exponent + power, x.is_minus); }

bool is_fewer(uvec2 a, uvec2 b) { return a.y < b.y || (a.y == b.y && a.x < b.x); }
bool is_smaller(Real a, Real b) { return a.exponent == b.exponent ? is_fewer(a.digits, b.digits) : a.exponent < b.exponent; }
bool is_same(Real a, Real b) { return a.digits == b.digits && a.exponent == b.exponent && a.is_minus == b.is_minus; }

uvec2 shifted_up(uvec2 digits, int count) { return long_shift_left(digits, Long(count, 0)); }

uvec2 shifted_down(uvec2 digits, int count) {
    uint n = count & 31;
    if (count > 31) return uvec2(count > 63 ? 0 : digits.y >> n, 0);
    return uvec2(digits.x >> n | digits.y << 1 << (31 - n), digits.y >> n);
}

uvec2 noting_loss(uvec2 digits, bool is_lost) { return uvec2(digits.x | uint(is_lost), digits.y); }

uvec2 shortened(uvec2 digits, int count) {
    uvec2 kept = shifted_down(digits, count);
    return noting_loss(kept, shifted_up(kept, count) != digits);
}

Real normalized(uvec2 digits, int exponent, bool is_minus) {
    if (digits == uvec2(0)) return zero(is_minus);
    int zeros = digits.y == 0 ? 63 - findMSB(digits.x) : 31 - findMSB(digits.y);
    return Real(shifted_up(digits, zeros), exponent - zeros, is_minus);
}

Real from_long(Long value) { return normalized(long_abs(value), 63, is_negative(value)); }

Long to_long(Real x) {
    if (x.exponent > 62 || is_invalid) return TOP;  // out of range: what x86 gives
    Long size = shifted_down(x.digits, 63 - x.exponent);
    return x.is_minus ? long_negate(size) : size;
}

// From the bits of a float32 or a float64, which have this many of fraction.
Real decoded(uvec2 bits, int fraction_bits) {
    int bias = fraction_bits == 23 ? 127 : 1023, head = int(shifted_down(bits, fraction_bits).x);
    int biased = head & 2 * bias + 1;
    bool is_minus = head != biased;
    uvec2 fraction = shifted_up(bits, 63 - fraction_bits) & ~TOP;
    if (biased > 2 * bias) {
        is_invalid = is_invalid || fraction != uvec2(0);
        return endless(is_minus);
    }
    return normalized(biased == 0 ? fraction : fraction | TOP, max(biased, 1) - bias, is_minus);
}

const uint TO_EVEN = 0, TO_ZERO = 1, DOWNWARD = 2, UPWARD = 3;

uvec2 rounded_off(Real x, int count, uint direction) {
    uvec2 quarters = shortened(x.digits, count - 2);
    uint rest = quarters.x & 3;
    bool grows = direction == TO_EVEN ? rest + (quarters.x >> 2 & 1) > 2
                                      : rest != 0 && direction == (x.is_minus ? DOWNWARD : UPWARD);
    return long_add(shifted_down(quarters, 2), long_of(grows));
}

uvec2 encoded(Real x, int fraction_bits) {
    int bias = fraction_bits == 23 ? 127 : 1023, biased = x.exponent + bias;
    uvec2 infinity = shifted_up(uvec2(2 * bias + 1, 0), fraction_bits);
    if (is_invalid) return infinity | shifted_down(infinity, 1);
    uvec2 digits = rounded_off(x, 63 - fraction_bits + max(1 - biased, 0), TO_EVEN);
    uvec2 size = long_add(shifted_up(uvec2(max(biased - 1, 0), 0), fraction_bits), digits);
    return (biased > 2 * bias ? infinity : size) | shifted_up(uvec2(x.is_minus ? 2 * bias + 2 : 0, 0), fraction_bits);
}

Real whole(Real x, uint direction) {
    return x.exponent > 60 ? x : normalized(rounded_off(x, 63 - x.exponent, direction), 63, x.is_minus);
}

// For a first estimate.
float roughly(Real x) { return ldexp(float(x.digits.y), clamp(x.exponent, -90, 90) - 31) * (x.is_minus ? -1 : 1); }
Real from_float(float x) { return decoded(uvec2(floatBitsToUint(x), 0), 23); }

Real plus(Real a, Real b) {
    bool swaps = is_smaller(a, b), opposes = a.is_minus != b.is_minus;
    Real large = swaps ? b : a, small = swaps ? a : b;
    is_invalid = is_invalid || (is_endless(small) && opposes);
    uvec2 first = shortened(large.digits, 1), second = shortened(small.digits, large.exponent - small.exponent + 1);
    uvec2 sum = opposes ? long_subtract(first, second) : long_add(first, second);
    return normalized(sum, large.exponent + 1, large.is_minus && !(opposes && sum == uvec2(0)));
}

Real minus(Real a, Real b) { return plus(a, negated(b)); }

// `digits * factor + carry`, the low word first.
uvec3 multiple(uvec2 digits, uint factor, uvec2 carry) {
    uvec2 high, low;
    umulExtended(digits, uvec2(factor), high, low);
    uvec2 first = long_add(uvec2(low.x, high.x), uvec2(carry.x, 0));
    return uvec3(first.x, long_add(long_add(uvec2(low.y, high.y), uvec2(first.y, 0)), uvec2(carry.y, 0)));
}

Real times(Real a, Real b) {
    bool is_minus = a.is_minus != b.is_minus;
    if (is_endless(a) || is_endless(b)) {
        is_invalid = is_invalid || is_nothing(a) || is_nothing(b);
        return endless(is_minus);
    }
    uvec3 low = multiple(a.digits, b.digits.x, uvec2(0)), high = multiple(a.digits, b.digits.y, low.yz);
    return normalized(noting_loss(high.yz, (low.x | high.x) != 0), a.exponent + b.exponent + 1, is_minus);
}

// The quotient's last 64 bits, and twice the remainder. Both operands are halved to make room.
uvec4 long_division(Real a, Real b, int steps) {
    uvec2 quotient = uvec2(0), rest = shortened(a.digits, 1), divisor = shortened(b.digits, 1);
    [[dont_unroll]] for (int step = 0; step < steps; step++) {
        bool fits = !is_fewer(rest, divisor);
        quotient = noting_loss(long_add(quotient, quotient), fits);
        rest = long_subtract(rest, fits ? divisor : uvec2(0));
        rest = long_add(rest, rest);
    }
    return uvec4(quotient, rest);
}

Real over(Real a, Real b) {
    bool is_minus = a.is_minus != b.is_minus;
    is_invalid = is_invalid || (is_endless(a) && is_endless(b)) || (is_nothing(a) && is_nothing(b));
    if (is_endless(a) || is_nothing(b)) return endless(is_minus);
    if (is_endless(b)) return zero(is_minus);
    uvec4 parts = long_division(a, b, 64);
    return normalized(noting_loss(parts.xy, parts.zw != uvec2(0)), a.exponent - b.exponent, is_minus);
}

Real modulo(Real a, Real b) {
    is_invalid = is_invalid || is_endless(a) || is_nothing(b);
    if (is_invalid || is_smaller(a, b)) return a;
    return normalized(long_division(a, b, a.exponent - b.exponent + 1).zw, b.exponent, a.is_minus);
}

// For a divisor below 2 ** 16.
Real shared_among(Real x, uint divisor) {
    uint middle = x.digits.y % divisor << 16 | x.digits.x >> 16, last = middle % divisor << 16 | x.digits.x & 0xFFFFu;
    return normalized(uvec2(middle / divisor << 16 | last / divisor, x.digits.y / divisor), x.exponent, x.is_minus);
}

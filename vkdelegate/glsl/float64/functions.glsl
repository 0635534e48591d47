// Roots, exponentials and trigonometry. The eleven spare digits keep each within an ulp of float64.

const Real HALF_PI = Real(uvec2(0x2168C235u, 0xC90FDAA2u), 0, false);
// In two parts, of which the first times an exponent is exact.
const Real LN2_HIGH = Real(uvec2(0xD1000000u, 0xB17217F7u), -1, false);
const Real LN2_LOW = Real(uvec2(0xE3B39804u, 0xCF79ABC9u), -41, false);

// The binary fraction 2 / π, after three words of zeros.
const uint TWO_OVER_PI[41] = uint[](
    0, 0, 0, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u,
    0xFE5163ABu, 0xDEBBC561u, 0xB7246E3Au, 0x424DD2E0u, 0x06492EEAu, 0x09D1921Cu, 0xFE1DEB1Cu, 0xB129A73Eu,
    0xE88235F5u, 0x2EBB4484u, 0xE99C7026u, 0xB45F7E41u, 0x3991D639u, 0x835339F4u, 0x9C845F8Bu, 0xBDF9283Bu,
    0x1FF897FFu, 0xDE05980Fu, 0xEF2F118Bu, 0x5A0A6D1Fu, 0x6D367ECFu, 0x27CB09B7u, 0x4F463F66u, 0x9E5FEA2Du,
    0x7527BAC7u, 0xEBE5F17Bu, 0x3D0739F7u, 0x8A5292EAu, 0x6BFB5FB1u, 0x1F8D5D08u, 0x56033046u, 0xFC7B6BABu
);

Real square_root(Real x) {
    is_invalid = is_invalid || (x.is_minus && !is_nothing(x));
    if (is_invalid || is_nothing(x) || is_endless(x)) return x;
    int power = x.exponent >> 1;
    Real inverse = scaled(from_float(inversesqrt(roughly(scaled(x, -2 * power)))), -power);
    [[dont_unroll]] for (uint step = 0; step < 2; step++) {
        inverse = plus(inverse, scaled(times(inverse, minus(ONE, times(x, times(inverse, inverse)))), -1));
    }
    return times(x, inverse);
}

Real exponential(Real x, bool less_one) {
    if (x.exponent > 13) return !x.is_minus ? endless(false) : less_one ? negated(ONE) : zero(false);
    int power = int(roundEven(roughly(x) * 1.44269504));
    Real doublings = from_long(long_of(power)), series = ONE;
    Real rest = minus(minus(x, times(doublings, LN2_HIGH)), times(doublings, LN2_LOW));
    [[dont_unroll]] for (uint k = 16; k > 1; k--) series = plus(ONE, shared_among(times(rest, series), k));
    Real excess = times(rest, series), result = scaled(plus(ONE, excess), power);
    return !less_one ? result : power == 0 ? excess : minus(result, ONE);
}

Real hyperbolic_tangent(Real x) {
    Real excess = exponential(scaled(signed_as(x, true), 1), true);
    return signed_as(over(excess, plus(excess, TWO)), x.is_minus);
}

// `excess` is x - 1, which the caller may know better than x.
Real logarithm(Real x, Real excess) {
    is_invalid = is_invalid || (x.is_minus && !is_nothing(x));
    if (is_nothing(x) || is_endless(x)) return endless(is_nothing(x));
    int power = x.exponent + int(x.digits.y > 0xB504F333u);
    if (power != 0) excess = minus(scaled(x, -power), ONE);
    Real ratio = over(excess, plus(excess, TWO)), square = times(ratio, ratio), series = zero(false);
    [[dont_unroll]] for (int k = 25; k > 0; k -= 2) series = plus(shared_among(ONE, k), times(square, series));
    Real doublings = from_long(long_of(power));
    return plus(times(doublings, LN2_HIGH), plus(times(doublings, LN2_LOW), scaled(times(ratio, series), 1)));
}

Real raised(Real base, Real power) {
    if (is_nothing(power) || is_same(base, ONE)) {
        is_invalid = false;
        return ONE;
    }
    bool is_whole = is_same(whole(power, TO_ZERO), power);
    bool is_odd = is_whole && !is_same(whole(scaled(power, -1), TO_ZERO), scaled(power, -1));
    is_invalid = is_invalid || (base.is_minus && !is_whole && !is_nothing(base) && !is_endless(base));
    Real size = signed_as(base, false), rate = logarithm(size, minus(size, ONE));
    return signed_as(exponential(is_nothing(rate) ? rate : times(rate, power), false), base.is_minus && is_odd);
}

// The sine of x and so many quarter turns. The reduction is Payne and Hanek's, as in chain/angles.glsl.
Real sine(Real x, uint quarters) {
    is_invalid = is_invalid || is_endless(x);
    if (x.exponent >= -1 && !is_endless(x)) {
        int start = x.exponent + 31;
        uvec4 turns = uvec4(0);
        uvec2 carry = uvec2(0);
        [[dont_unroll]] for (int word = start / 32 + 5; word >= start / 32; word--) {
            uint factor = shifted_up(uvec2(TWO_OVER_PI[word + 1], TWO_OVER_PI[word]), start % 32).y;
            uvec3 product = multiple(x.digits, factor, carry);
            turns = uvec4(turns.yzw, product.x);
            carry = product.yz;
        }
        uint nearest = turns.w + (1u << 29) >> 30;
        Real fraction = plus(from_long(Long(turns.z, turns.w - (nearest << 30))), normalized(turns.xy, -1, false));
        quarters += x.is_minus ? 0 - nearest : nearest;
        x = times(scaled(fraction, -62), signed_as(HALF_PI, x.is_minus));
    }
    Real square = times(x, x), series = ONE;
    [[dont_unroll]] for (int k = 21 - int(quarters & 1); k > 1; k -= 2) {
        series = minus(ONE, shared_among(times(square, series), k * (k - 1)));
    }
    Real size = (quarters & 1) == 0 ? times(x, series) : series;
    return (quarters & 2) == 0 ? size : negated(size);
}

// Corrects float32's answer by the small angle between that and the point.
Real angle_of(Real y, Real x) {
    if (is_endless(y) || is_endless(x) || (is_nothing(y) && is_nothing(x))) {
        bool is_level = is_endless(x) || is_nothing(y);
        y = is_endless(y) ? signed_as(ONE, y.is_minus) : zero(y.is_minus);
        x = is_level ? signed_as(ONE, x.is_minus) : zero(x.is_minus);
    }
    int power = max(y.exponent, x.exponent);
    Real estimate = from_float(float_atan2(roughly(scaled(y, -power)), roughly(scaled(x, -power))));
    if (estimate.exponent < -40) estimate = zero(false);
    Real across = sine(estimate, 0), along = sine(estimate, 1);
    Real error = over(minus(times(y, along), times(x, across)), plus(times(x, along), times(y, across)));
    return signed_as(plus(estimate, error), y.is_minus);
}

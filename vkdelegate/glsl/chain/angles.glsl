// Trigonometry, to a few ulp at any angle. GLSL's own is only specified within ±π, to 11 bits.

const float PI = 3.14159265;

// Three words of the binary fraction 2 / π, after a word of zeros, from the bit `start`.
uvec3 bits_of_two_over_pi(int start) {
    uvec4 words = uvec4(0, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u);
    if (start >= 32) words = uvec4(words.yzw, 0xF534DDC0u);
    if (start >= 64) words = uvec4(words.yzw, 0xDB629599u);
    if (start >= 96) words = uvec4(words.yzw, 0x3C439041u);
    if (start >= 128) words = uvec4(words.yzw, 0xFE5163ABu);
    return words.xyz << (start & 31) | words.yzw >> 1 >> (31 - (start & 31));
}

// The sine and the cosine. Payne and Hanek's reduction: whole turns overflow out of an integer
// product, which leaves the quadrant in its top two bits and the angle within it below them.
vec2 sine_and_cosine(float angle) {
    uvec3 high, low;
    umulExtended(uvec3(significand(angle)), bits_of_two_over_pi(biased_exponent(angle) - 120), high, low);
    Long turns = long_add(low.yx, high.zy);
    float fraction = float(int(turns.y << 2 | turns.x >> 30)) + float(turns.x << 2) * exp2(-32.0);

    bool is_small = abs(angle) < PI / 4;
    uint quadrant = is_small ? 0 : turns.y + (1u << 29) >> 30;
    float x = is_small ? abs(angle) : fraction * (PI * exp2(-33.0)), z = x * x;
    float sine = x + x * z * (-1 / 6.0 + z * (1 / 120.0 + z * (-1 / 5040.0 + z * (1 / 362880.0))));
    float cosine = 1 + z * (-0.5 + z * (1 / 24.0 + z * (-1 / 720.0 + z * (1 / 40320.0 - z * (1 / 3628800.0)))));

    vec2 pair = ((quadrant & 1) == 0 ? vec2(sine, cosine) : vec2(cosine, -sine)) * (quadrant < 2 ? 1 : -1);
    return is_finite(angle) ? vec2(has_sign(angle) ? float_negate(pair.x) : pair.x, pair.y) : vec2(NOT_A_NUMBER);
}

float float_sin(float x) { return sine_and_cosine(x).x; }
float float_cos(float x) { return sine_and_cosine(x).y; }

float float_tan(float x) {
    vec2 pair = sine_and_cosine(x);
    return pair.x / pair.y;
}

float float_atan2(float y, float x) {
    float larger = max(abs(x), abs(y)), smaller = min(abs(x), abs(y));
    float t = is_zero(larger) ? 0 : is_infinite(smaller) ? 1 : float_true_divide(smaller, larger), z = t * t;
    float series = -0.0758053213 + z * (0.0435529351 + z * (-0.0165807754 + z * 0.00297447923));
    float angle = t + t * z * (-0.333331674 + z * (0.199941367 + z * (-0.142142043 + z * (0.106789209 + z * series))));
    if (abs(y) > abs(x)) angle = PI / 2 - angle;
    return are_ordered(x, y) ? float_copysign(has_sign(x) ? PI - angle : angle, y) : NOT_A_NUMBER;
}

// The other leg of a right triangle whose hypotenuse is 1.
float other_leg(float x) {
    precise float square = (1 - x) * (1 + x);
    return abs(x) > 1 ? NOT_A_NUMBER : sqrt(square);
}

float float_atan(float x) { return float_atan2(x, 1); }
float float_asin(float x) { return float_atan2(x, other_leg(x)); }
float float_acos(float x) { return float_atan2(other_leg(x), x); }

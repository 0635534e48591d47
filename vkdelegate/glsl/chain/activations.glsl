// The activations that run in the epilogues of matrix products, where every instruction counts.

// Read as integers, the negative floats come first, up to -infinity. NaN is beyond, and is kept.
float float_relu(float x) { return floatBitsToInt(x) > int(0xFF800000u) ? x : 0.0; }

// The bounds must not be NaN.
float float_hardtanh(float x, float low, float high) { return is_nan(x) ? x : lesser_of(greater_of(x, low), high); }

float float_leaky_relu(float x, float slope) { return floatBitsToInt(x) > 0 ? x : x * slope; }

float float_sigmoid(float x) {
    float ratio = 1 / (1 + exp2(-LOG2_E * tamed(x, 87)));
    return keeping_nan(x, !KEEPS_INFINITIES && is_below(x, -87) ? 0 : ratio);
}

float float_silu(float x) { return x * float_sigmoid(x); }
float float_hardsigmoid(float x) { return float_hardtanh(x + 3, 0, 6) * (1 / 6.0); }
float float_hardswish(float x) { return x * float_hardsigmoid(x); }

float float_gelu(float x) {
    float tail = normal_tail(abs(x));
    return x * (x < 0 ? tail : 1 - tail);
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
float float_tanh_gelu(float x) {
    float near = tamed(x, 11);
    return x * float_sigmoid(near * (1.59576912 + 0.0713548163 * near * near));
}

// tanh(softplus(x)) as a ratio of exponentials, which is 1 to the last bit from 20 on.
float float_mish(float x) {
    float e = exp2(LOG2_E * min(tamed(x, 200), 20.0)), n = e * (e + 2);
    return x * (n / (n + 2));
}

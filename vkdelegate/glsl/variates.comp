#version 450
// Draws from the distributions that take an unknown number of attempts, one invocation an element.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint count, first, generator_offset;
    uint chain[29];
} p;

INPUT(0, generator)

#include "chain/chain.glsl"

const uint LOG_GAMMA = 0, POISSON = 1, BINOMIAL = 2;
layout(constant_id = 0) const uint KIND = LOG_GAMMA;

const uint MOST_ATTEMPTS = 100;  // the chance of needing more is below 1e-30
const float FEW = 10;  // events that are expected, below which they are counted one by one

uint element, attempts = 0;

// Four new numbers inside (0, 1).
vec4 uniforms() {
    Long seed = generator_load_long(p.generator_offset), draw = generator_load_long(p.generator_offset + 1);
    return (vec4(philox(seed, draw, Long(p.first + element, attempts++)) >> 9) + 0.5) * exp2(-23.0);
}

// x - log(1 + x), which cancels near 0.
float log_shortfall(float x) {
    float s = x / (2 + x), z = s * s;
    return abs(x) < 0.25 ? s * (x - 2 * z * (1 / 3.0 + z * (1 / 5.0 + z * (1 / 7.0)))) : x - float_log1p(x);
}

// Marsaglia and Tsang's method. As a logarithm, since the draws for a small shape underflow.
float log_gamma_variate(float shape) {
    float d = shape + (shape < 1 ? 2 / 3.0 : -1 / 3.0), c = inversesqrt(d) / 3, excess = 0;
    vec4 u;
    while (attempts < MOST_ATTEMPTS) {
        u = uniforms();
        float x = sqrt(-2 * float_log(u.x)) * float_cos(2 * PI * u.y), y = c * x;
        if (y < -0.999) continue;
        excess = y;
        if (float_log(u.z) < 0.5 * x * x - d * (y * y * (3 + y) + 3 * log_shortfall(y))) break;
    }
    return float_log(d) + 3 * float_log1p(excess) + (shape < 1 ? float_log(u.w) / max(shape, 1e-30) : 0);
}

// The logarithm of a Poisson probability, in Loader's form, where no large terms cancel.
// `surplus` is k less the mean.
float log_poisson(float k, float surplus, float mean) {
    if (k < 1) return -mean;
    float stirling = k < 2 ? 0.0810614668 : (1 / 12.0 - (1 / 360.0 - 1 / (1260 * k * k)) / (k * k)) / k;
    return -k * log_shortfall(-surplus / k) - 0.5 * float_log(2 * PI * k) - stirling;
}

// Hörmann's transformed rejection, PTRS.
float poisson_variate(float rate) {
    if (rate < FEW) {
        float waited = 0;
        while (attempts < MOST_ATTEMPTS && waited < rate) waited -= float_log(uniforms().x);
        return float(max(attempts, 1) - 1);
    }
    float b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b, whole = floor(rate), steps = 0;
    while (attempts < MOST_ATTEMPTS) {
        vec2 u = uniforms().xy - vec2(0.5, 0);
        float edge = 0.5 - abs(u.x);
        steps = floor((2 * a / edge + b) * u.x + (rate - whole) + 0.43);
        if (whole + steps < 0 || edge < 1e-4) continue;
        float height = u.y * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b);
        if (float_log(height) <= log_poisson(whole + steps, steps - (rate - whole), rate)) break;
    }
    return whole + steps;
}

// Up to a constant, a binomial probability is the product of those of the successes and the failures.
float log_binomial(float k, float surplus, float trials, float mean) {
    return log_poisson(k, surplus, mean) + log_poisson(trials - k, -surplus, trials - mean);
}

// His BTRS, for a chance of at most a half.
float binomial_variate(float trials, float chance) {
    float mean = trials * chance;
    if (mean < FEW) {
        float used = 0, scale = 1 / min(float_log1p(-chance), -1e-36);
        while (attempts < MOST_ATTEMPTS && used <= trials) used += ceil(float_log(uniforms().x) * scale);
        return mean > 0 ? float(attempts - 1) : 0;
    }
    float spread = sqrt(mean * (1 - chance)), b = 1.15 + 2.53 * spread, a = -0.0873 + 0.0248 * b + 0.01 * chance;
    float whole = floor(mean), part = mean - whole, to_mode = floor(part + chance), steps = 0;
    float peak = log_binomial(whole + to_mode, to_mode - part, trials, mean);
    while (attempts < MOST_ATTEMPTS) {
        vec2 u = uniforms().xy - vec2(0.5, 0);
        float edge = 0.5 - abs(u.x);
        steps = floor((2 * a / edge + b) * u.x + part + 0.5);
        if (whole + steps < 0 || whole + steps > trials || edge < 1e-4) continue;
        float height = u.y * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b);
        if (float_log(height) <= log_binomial(whole + steps, steps - part, trials, mean) - peak) break;
    }
    return whole + steps;
}

void run() {
    element = group_index() * GROUP_SIZE + invocation_index();
    if (element >= p.count) return;
    vec2 given = fetch4(element, 0, KIND == BINOMIAL ? 2 : 1, 0).xy;
    // From here on, the spread is far below the distance between floats.
    float size = min(abs(tamed(given.x, 1e30)), 1e30), result;
    if (KIND == LOG_GAMMA) {
        result = size < 1e30 ? log_gamma_variate(size) : float_log(given.x);
    } else if (KIND == POISSON) {
        result = size < 1e30 ? poisson_variate(size) : given.x;
    } else {
        float fewer = binomial_variate(floor(size), min(given.y, 1 - given.y));
        result = size < 1e30 ? (given.y > 0.5 ? size - fewer : fewer) : given.x * given.y;
    }
    emit_vector(element, 0, vec4(result));
}

#version 450
#pragma variant SUBGROUPS
// Softmax and the norms: finds each row's centre, then its spread, then rescales it.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, columns;
    float epsilon;
    uint chain[29];
} p;

#include "chain/chain.glsl"

const uint SOFTMAX = 0, LOG_SOFTMAX = 1, SAFE_SOFTMAX = 2, LAYER_NORM = 3, RMS_NORM = 4;
layout(constant_id = 0) const uint KIND = SOFTMAX;
// Each member holds this many quads in registers. Longer rows are fetched again for each pass.
layout(constant_id = 1) const uint HELD = 1;
layout(constant_id = 2) const bool FITS = true;
// The members hold exactly one row, so no branch keeps the sink's loads from overlapping.
layout(constant_id = 3) const bool IS_FULL = false;
const bool EXPONENTIAL = KIND < LAYER_NORM;

#define Partial float
bool seeking_maximum;
Partial combine(Partial a, Partial b) { return seeking_maximum ? greater_of(a, b) : a + b; }

#include "lib/team.glsl"

vec4 held[HELD];

uint column_of(uint start, uint quad) { return start + (quad * TEAM_SIZE + team_member()) * 4; }

void hold(uint row, uint start) {
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        held[i] = fetch4(row, min(column_of(start, i), (p.columns - 1) & ~3u), p.columns, 0);
    }
}

float include(float total, vec4 values, uint column, float identity) {
    if (!IS_FULL) values = mix(vec4(identity), values, lessThan(column + uvec4(0, 1, 2, 3), uvec4(p.columns)));
    return combine(total, combine(combine(values.x, values.y), combine(values.z, values.w)));
}

// The exponentials of values less their row's maximum. That difference may overflow.
vec4 weights_of(vec4 values, float centre) {
    vec4 weights = exp(values - centre);
    if (KEEPS_INFINITIES) return weights;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        bool vanishes = is_below(values[i], centre - 128);
        weights[i] = is_nan(values[i]) || !is_finite(centre) ? NOT_A_NUMBER : vanishes ? 0 : weights[i];
    }
    return weights;
}

void run() {
    uint row = min(team_index(), p.rows - 1);
    const uint stride = HELD * TEAM_SIZE * 4;
    uint end = FITS ? 1 : p.columns;
    if (FITS) hold(row, 0);

    float centre = 0;
    if (KIND != RMS_NORM) {
        seeking_maximum = EXPONENTIAL;
        float identity = EXPONENTIAL ? MINUS_INFINITY : 0;
        centre = identity;
        for (uint start = 0; start < end; start += stride) {
            if (!FITS) hold(row, start);
            [[unroll]] for (uint i = 0; i < HELD; i++) centre = include(centre, held[i], column_of(start, i), identity);
        }
        centre = EXPONENTIAL ? team_reduce(centre) : team_reduce(centre) / float(p.columns);
    }
    // A row of nothing but -inf has no maximum to subtract; attention wants zeros from it.
    if (KIND == SAFE_SOFTMAX && is_minus_infinity(centre)) centre = 0;

    seeking_maximum = false;
    float spread = 0;
    for (uint start = 0; start < end; start += stride) {
        if (!FITS) hold(row, start);
        [[unroll]] for (uint i = 0; i < HELD; i++) {
            vec4 centred = held[i] - centre;
            spread = include(spread, EXPONENTIAL ? weights_of(held[i], centre) : centred * centred, column_of(start, i), 0);
        }
    }
    spread = team_reduce(spread);
    if (KIND == SAFE_SOFTMAX && floatBitsToUint(spread) == 0) spread = 1;
    float scale = EXPONENTIAL ? 1 / spread : inversesqrt(spread / float(p.columns) + p.epsilon);

    if (team_index() >= p.rows) return;
    for (uint start = 0; start < end; start += stride) {
        if (!FITS) hold(row, start);
        [[unroll]] for (uint i = 0; i < HELD; i++) {
            vec4 centred = held[i] - centre;
            vec4 values = KIND == LOG_SOFTMAX ? centred - keeping_nan(spread, log(spread)) : (EXPONENTIAL ? weights_of(held[i], centre) : centred) * scale;
            if (IS_FULL || column_of(start, i) < p.columns) emit4(row, column_of(start, i), p.columns, values);
        }
    }
}

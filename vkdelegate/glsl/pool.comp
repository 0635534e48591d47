#version 450
// The maximum or the sum of each window.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint pixels, channels;
    uint input_size[3], output_size[3];
    uint chain[24];
} p;

#include "chain/chain.glsl"
#include "lib/window.glsl"

layout(constant_id = 0) const bool MAXIMUM = true;

vec4 start() { return vec4(MAXIMUM ? MINUS_INFINITY : 0); }

vec4 accumulate(vec4 total, vec4 values, uint weight_index) {
    if (!MAXIMUM) return total + values;
    [[unroll]] for (uint i = 0; i < 4; i++) total[i] = float_maximum(total[i], values[i]);
    return total;
}

#include "lib/sliding.glsl"

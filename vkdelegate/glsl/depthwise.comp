#version 450
// Depthwise convolution. The weights are taps by channels, padded to a multiple of four.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint pixels, channels, weight_offset;
    uint input_size[3], output_size[3];
    uint chain[23];
} p;

INPUT(0, weight)

#include "chain/chain.glsl"
#include "lib/window.glsl"

vec4 start() { return vec4(0); }

vec4 accumulate(vec4 total, vec4 values, uint weight_index) {
    return total + values * weight_load4(p.weight_offset + weight_index);
}

#include "lib/sliding.glsl"

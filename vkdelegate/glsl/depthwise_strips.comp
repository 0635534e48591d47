#version 450
// Depthwise convolution with a large, undilated window in one or two dimensions. A team takes four
// channels of STRIP neighbouring pixels, which share most of their loads. Its members take turns
// through the window's rows, so that a small image too has many loads in flight.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint pixels, channels, weight_offset;
    uint input_size[3], output_size[3];
    uint chain[23];
} p;

INPUT(0, weight)

#include "chain/chain.glsl"
#include "lib/window.glsl"

layout(constant_id = 0) const uint STRIP = 4;
layout(constant_id = 1) const uint TEAM_SIZE = 1;
const uint TEAMS = GROUP_SIZE / TEAM_SIZE, SPAN = (STRIP - 1) * uint(STRIDE_X) + uint(SIZE_X);

shared vec4 partials[TEAM_SIZE == 1 ? 1 : STRIP * GROUP_SIZE];
vec4 totals[STRIP];

void add_row(ivec4 origin, uint y, uint channel) {
    bool is_inside = y < uint(SIZE_Y) && uint(origin.y) + y < p.input_size[1];
    vec4 values[SPAN];
    // Padding reads pixel 0 rather than branching, so that all the loads overlap.
    [[unroll]] for (uint x = 0; x < SPAN; x++) {
        bool inside = is_inside && uint(origin.x) + x < p.input_size[2];
        vec4 fetched = fetch4(inside ? uint(origin.w) + y * p.input_size[2] + x : 0, channel, p.channels, 0);
        values[x] = inside ? fetched : vec4(0);
    }
    [[unroll]] for (uint x = 0; x < uint(SIZE_X); x++) {
        uint tap = min(y, uint(SIZE_Y) - 1) * uint(SIZE_X) + x;
        vec4 weight = weight_load4(p.weight_offset + tap * ceil_div(p.channels, 4) * 4 + channel);
        [[unroll]] for (uint i = 0; i < STRIP; i++) totals[i] += values[i * uint(STRIDE_X) + x] * weight;
    }
}

vec4 team_total(uint pixel) {
    vec4 total = vec4(0);
    [[unroll]] for (uint i = 0; i < TEAM_SIZE; i++) total += partials[pixel * GROUP_SIZE + i * TEAMS + invocation_index() % TEAMS];
    return total;
}

void run() {
    uint member = invocation_index() / TEAMS, index = group_index() * TEAMS + invocation_index() % TEAMS;
    uint quads = ceil_div(p.channels, 4), width = p.output_size[2], strips = ceil_div(width, STRIP);
    uint strip = quotient(index, quads), channel = (index - strip * quads) * 4;
    uint line = quotient(strip, strips), x = (strip - line * strips) * STRIP, first = line * width + x;
    uint count = first < p.pixels ? min(STRIP, width - x) : 0;

    ivec4 origin = window_origin(min(first, p.pixels - 1));
    [[unroll]] for (uint i = 0; i < STRIP; i++) totals[i] = vec4(0);
    for (uint y = 0; y < uint(SIZE_Y); y += TEAM_SIZE) add_row(origin, y + member, channel);

    if (TEAM_SIZE == 1) {
        [[unroll]] for (uint i = 0; i < STRIP; i++) {
            if (i < count) emit4(first + i, channel, p.channels, totals[i]);
        }
        return;
    }
    [[unroll]] for (uint i = 0; i < STRIP; i++) partials[i * GROUP_SIZE + invocation_index()] = totals[i];
    barrier();
    for (uint i = member; i < count; i += TEAM_SIZE) emit4(first + i, channel, p.channels, team_total(i));
}

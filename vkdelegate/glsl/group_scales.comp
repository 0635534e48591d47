#version 450
#pragma variant SUBGROUPS
// Joins the strips that moments.comp has measured, into what standardizes each group of channels:
// a scale, and then a shift. A team takes one group of one image.
// The sink is [image, scale or shift, group] by the group's channels, which all get the same.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint images, pixels, groups, width, strips, strip_length;  // `width` channels make a group
    float epsilon;
    uint moments_offset;
    uint chain[24];
} p;

INPUT(0, moments)  // [image, strip, mean or squared deviations, channel]

#include "chain/chain.glsl"

#define Partial float
Partial combine(Partial a, Partial b) { return a + b; }

#include "lib/team.glsl"

uint start;

// The group's mean of its distances from `centre`, or of their squares.
float mean_of(float centre, bool squared) {
    uint channels = p.groups * p.width;
    float total = 0;
    for (uint at = team_member(); at < p.strips * p.width; at += TEAM_SIZE) {
        uint strip = at / p.width, address = start + strip * 2 * channels + at % p.width;
        float distance = moments_load(address) - centre, count = min(p.strip_length, p.pixels - strip * p.strip_length);
        total += squared ? moments_load(address + channels) + distance * distance * count : distance * count;
    }
    return team_reduce(total) / (float(p.pixels) * p.width);
}

void run() {
    uint image = team_index() / p.groups, group = team_index() % p.groups;
    start = p.moments_offset + (min(image, p.images - 1) * p.strips * 2 * p.groups + group) * p.width;
    float mean = mean_of(0, false), scale = inversesqrt(mean_of(mean, true) + p.epsilon);
    for (uint at = team_member(); at < 2 * ceil_div(p.width, 4) && image < p.images; at += TEAM_SIZE) {
        emit4((2 * image + at % 2) * p.groups + group, at / 2 * 4, p.width, vec4(at % 2 == 0 ? scale : -mean * scale));
    }
}

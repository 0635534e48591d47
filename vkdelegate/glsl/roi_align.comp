#version 450
// The mean of bilinear samples in each bin of each region. A row of the source is a pixel, and one of the sink is
// [part, region, bin]. The parts of a bin take turns at its rows of samples.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint parts, region_count, channels, height, width, bins_down, bins_across;
    uint regions_offset;
    uint chain[24];
} p;

// For each region: its image, and for y and then x its start, a bin's length and its number of samples.
INPUT(0, regions)

#include "chain/chain.glsl"

struct Taps {
    uint low, high;
    float weight;  // of `high`
    bool is_inside;
};

Taps taps_of(vec3 axis, uint bin, uint turn, uint size) {
    precise float at = axis.x + bin * axis.y + float_true_divide((turn + 0.5) * axis.y, axis.z);
    bool is_inside = !is_nan(at) && at >= -1 && at <= size;
    float within = is_inside ? clamp(at, 0, size - 1) : 0;
    uint low = uint(within);
    return Taps(low, min(low + 1, size - 1), within - low, is_inside);
}

vec4 along_row(uint row, Taps x, uint channel) {
    vec4 left = fetch4(row * p.width + x.low, channel, p.channels, 0);
    return left * (1 - x.weight) + fetch4(row * p.width + x.high, channel, p.channels, 0) * x.weight;
}

void run() {
    uint index = group_index() * GROUP_SIZE + invocation_index(), quads = ceil_div(p.channels, 4);
    uint row = index / quads, channel = index % quads * 4, bins = p.bins_down * p.bins_across;
    uint bin = row % bins, region = row / bins % p.region_count, part = row / bins / p.region_count;
    if (part >= p.parts) return;
    vec4 down = regions_load4(p.regions_offset + region * 8);
    vec4 across = regions_load4(p.regions_offset + region * 8 + 4);
    uint first_row = uint(down.x) * p.height;
    vec4 total = vec4(0);
    for (uint i = part; i < uint(down.w); i += p.parts) {
        Taps y = taps_of(down.yzw, bin / p.bins_across, i, p.height);
        for (uint j = 0; y.is_inside && j < uint(across.w); j++) {
            Taps x = taps_of(across.yzw, bin % p.bins_across, j, p.width);
            vec4 value = along_row(first_row + y.low, x, channel) * (1 - y.weight);
            value += along_row(first_row + y.high, x, channel) * y.weight;
            total += x.is_inside ? value : vec4(0);
        }
    }
    emit4(row, channel, p.channels, total / max(down.w * across.w, 1));
}

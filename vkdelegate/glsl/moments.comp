#version 450
// Cuts each image into strips of pixels, and gives two rows for each: every channel's mean, and its
// sum of squared deviations. A team takes four channels of a strip, and reads them only once.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint images, pixels, channels, strips, strip_length;
    uint chain[27];
} p;

#include "chain/chain.glsl"

// The sums of distances from the strip's first pixel, and of their squares. That pixel is near
// enough to the mean for the two not to cancel.
#define Partial mat2x4

Partial combine(Partial a, Partial b) { return a + b; }

#include "lib/team.glsl"

void run() {
    uint quads = ceil_div(p.channels, 4), channel = team_index() % quads * 4, strip = team_index() / quads;
    uint image = strip / p.strips, start = strip % p.strips * p.strip_length;
    uint first = image * p.pixels + start;
    uint count = image < p.images ? min(p.strip_length, p.pixels - start) : 0;

    vec4 origin = count > 0 ? fetch4(first, channel, p.channels, 0) : vec4(0);
    Partial sums = Partial(0);
    for (uint pixel = team_member(); pixel < count; pixel += TEAM_SIZE) {
        vec4 distance = fetch4(first + pixel, channel, p.channels, 0) - origin;
        sums += Partial(distance, distance * distance);
    }
    sums = team_reduce(sums);

    if (count == 0 || team_member() != 0) return;
    vec4 shift = sums[0] / count;
    emit4(2 * strip, channel, p.channels, origin + shift);
    emit4(2 * strip + 1, channel, p.channels, sums[1] - sums[0] * shift);
}

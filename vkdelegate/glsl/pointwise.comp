#version 450
// Runs a chain once for every element.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint count;
    uint chain[31];
} p;

#include "chain/chain.glsl"

void run() {
    uint column = (group_index() * GROUP_SIZE + invocation_index()) * SINK_WIDTH;
    if (column < p.count) emit_vector(0, column, vec4(0));
}

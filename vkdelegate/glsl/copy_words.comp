#version 450
// Copies raw memory, 16 bytes an invocation.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint quads;
} p;

INPUT(0, x)
OUTPUT(1, y)

void main() {
    uint index = group_index() * GROUP_SIZE + invocation_index();
    if (index < p.quads) y_quads[index] = x_quads[index];
}

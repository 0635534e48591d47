#version 450
// Rearranges N by K weights for gemm/unshared.glsl. A subgroup loads one fragment as usual, and each
// invocation stores the eight elements that the driver gave it.
#include "lib/cooperative.glsl"

layout(push_constant) uniform Parameters {
    uint n, k;
    uint weights_offset;
} p;

INPUT(0, weights)
OUTPUT(1, result)  // [N / FRAGMENT_N, K / FRAGMENT_K, invocation, 8]

void main() {
    uint fragment = group_index() * (GROUP_SIZE / SUBGROUP_SIZE) + gl_SubgroupID, along = p.k / FRAGMENT_K;
    if (fragment >= p.n / FRAGMENT_N * along) return;
    uint first = p.weights_offset + fragment / along * FRAGMENT_N * p.k + fragment % along * FRAGMENT_K;
    Right right;
    coopMatLoad(right, weights_quads, first / 8, p.k / 8, COLUMN_MAJOR);
    uvec4 own;
    [[unroll]] for (int e = 0; e < 4; e++) own[e] = packFloat2x16(f16vec2(right[2 * e], right[2 * e + 1]));
    result_quads[fragment * SUBGROUP_SIZE + gl_SubgroupInvocationID] = own;
}

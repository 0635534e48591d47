// What every shader starts with.
#extension GL_EXT_control_flow_attributes : require

#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
// The pipeline requires this size, and full subgroups.
layout(constant_id = 90) const uint SUBGROUP_SIZE = 32;
#else
const uint SUBGROUP_SIZE = 1;
#endif

layout(local_size_x_id = 91) in;
layout(constant_id = 92) const uint GROUP_SIZE = 128;
// It adds a zero. NVIDIA's driver would otherwise reuse the code of a twin that ignores a dispatch's base.
layout(constant_id = 98) const bool IS_SLICED = false;

// Grids are two-dimensional only because an axis may stop at 65,535, and so may have spare groups.
uint group_index() {
    return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x + (IS_SLICED ? gl_WorkGroupID.z : 0);
}

uint invocation_index() {
#ifdef SUBGROUPS
    return gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID;
#else
    return gl_LocalInvocationIndex;
#endif
}

// Whether this invocation has work on its `turn`th go at `count` items. Mostly that is a constant.
bool has_turn(uint turn, uint count) { return (turn + 1) * GROUP_SIZE <= count || turn * GROUP_SIZE + invocation_index() < count; }

uint ceil_div(uint value, uint divisor) { return (value + divisor - 1) / divisor; }

// Set where every dividend is below 2^20. Floats then divide exactly, in a third of the instructions.
layout(constant_id = 88) const bool SMALL_DIVIDENDS = false;
uint quotient(uint value, uint divisor) { return SMALL_DIVIDENDS ? uint((value + 0.5) / divisor) : value / divisor; }

#include "lib/infinities.glsl"
#include "lib/halves.glsl"
#include "lib/types.glsl"
#include "lib/buffers.glsl"

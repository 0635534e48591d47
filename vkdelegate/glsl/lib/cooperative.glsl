// What a shader that uses cooperative matrices starts with.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define SUBGROUPS
#include "lib/common.glsl"

layout(constant_id = 95) const uint FRAGMENT_M = 16;
layout(constant_id = 96) const uint FRAGMENT_N = 16;
layout(constant_id = 97) const uint FRAGMENT_K = 16;

#define Left coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#define HalfSums coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>

#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

// lavapipe counts a subgroup's barrier as one of the workgroup's, so subgroups that pass different
// numbers of them fall out of step. Each of its subgroups is one vector, and needs no waiting.
layout(constant_id = 89) const bool LOCKSTEP_SUBGROUPS = false;
#define subgroupBarrier() (LOCKSTEP_SUBGROUPS ? subgroupMemoryBarrierShared() : subgroupBarrier())

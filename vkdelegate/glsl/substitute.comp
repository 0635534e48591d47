#version 450
// Solves small triangular systems, with one invocation for each right-hand side.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint systems, per_matrix, triangle_offset, strides[3];
    uint chain[26];
} p;

INPUT(0, triangle)

#include "chain/chain.glsl"

layout(constant_id = 0) const uint ORDER = 4;
layout(constant_id = 1) const bool IS_UPPER = false;
layout(constant_id = 2) const bool HAS_UNIT_DIAGONAL = false;

shared float unknowns[ORDER * GROUP_SIZE];  // a private array would not stay in registers
#define UNKNOWN(at) unknowns[(at) * GROUP_SIZE + invocation_index()]

uint in_turn(uint turn) { return IS_UPPER ? ORDER - 1 - turn : turn; }

void run() {
    uint system = group_index() * GROUP_SIZE + invocation_index();
    if (system >= p.systems) return;
    for (uint at = 0; at < ORDER; at += 4) {
        vec4 values = fetch4(system, at, ORDER, 0);
        for (uint i = 0; i < min(4, ORDER - at); i++) UNKNOWN(at + i) = values[i];
    }
    uint matrix = p.triangle_offset + system / p.per_matrix * p.strides[0];
    [[dont_unroll]] for (uint turn = 0; turn < ORDER; turn++) {
        uint row = in_turn(turn), start = matrix + row * p.strides[1];
        float rest = UNKNOWN(row);
        for (uint known = 0; known < turn; known++) {
            rest -= triangle_load(start + in_turn(known) * p.strides[2]) * UNKNOWN(in_turn(known));
        }
        UNKNOWN(row) = HAS_UNIT_DIAGONAL ? rest : float_true_divide(rest, triangle_load(start + row * p.strides[2]));
    }
    for (uint at = 0; at < ORDER; at += 4) {
        uvec4 i = min(at + uvec4(0, 1, 2, 3), ORDER - 1);
        emit4(system, at, ORDER, vec4(UNKNOWN(i.x), UNKNOWN(i.y), UNKNOWN(i.z), UNKNOWN(i.w)));
    }
}

#version 450
// Cuts each row of integers into runs, sorts each with a bitonic network, and emits its `kept` least.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, columns, runs_per_row, kept;
    uint chain[28];
} p;

#include "chain/chain.glsl"

// Both are powers of two. A workgroup holds several short runs at once.
layout(constant_id = 0) const uint RUN_LENGTH = 256;
layout(constant_id = 1) const uint HELD = 256;

const Long GREATEST = Long(~0u, ~0u >> 1);

shared Long keys[HELD];

// The row of a slot, which of that row's runs it is in, and its place in the run.
uvec3 locate(uint slot) {
    uint run = group_index() * (HELD / RUN_LENGTH) + slot / RUN_LENGTH;
    return uvec3(run / p.runs_per_row, run % p.runs_per_row, slot % RUN_LENGTH);
}

bool is_inside(uvec3 at) { return at.x < p.rows && at.y * RUN_LENGTH + at.z < p.columns; }

// Orders each slot whose bit `distance` is clear with the one that differs from it in `flipped`.
void exchange(uint distance, uint flipped) {
    [[unroll]] for (uint first = 0; first < HELD / 2; first += GROUP_SIZE) {
        uint pair = first + invocation_index();
        uint low = 2 * pair - (pair & distance - 1), high = low ^ flipped;
        Long a = keys[low], b = keys[high];
        if (is_less(b, a)) {
            keys[low] = b;
            keys[high] = a;
        }
    }
    barrier();
}

void run() {
    for (uint first = 0; first < HELD; first += GROUP_SIZE) {
        uint slot = first + invocation_index();
        uvec3 at = locate(slot);
        keys[slot] = is_inside(at) ? fetch_long(at.x, at.y * RUN_LENGTH + at.z) : GREATEST;
    }
    barrier();
    [[dont_unroll]] for (uint sorted = 1; sorted < RUN_LENGTH; sorted *= 2) {
        [[dont_unroll]] for (uint distance = sorted; distance > 0; distance /= 2) {
            exchange(distance, distance == sorted ? 2 * sorted - 1 : distance);
        }
    }
    for (uint first = 0; first < HELD; first += GROUP_SIZE) {
        uint slot = first + invocation_index();
        uvec3 at = locate(slot);
        if (is_inside(at) && at.z < p.kept) emit_long(at.x, at.y * p.kept + at.z, keys[slot]);
    }
}

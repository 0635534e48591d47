#version 450
#pragma variant SUBGROUPS
// A product with a few rows, which is bound by reading B once. A team computes four columns.
// The source is [batch, ROWS] by K, and the sink [batch, ROWS] by N.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint n, k, batches, inner_batches;
    uint b_offset, b_strides[3];
    uint chain[24];
} p;

INPUT(0, b)

#include "chain/chain.glsl"
#include "chain/touch.glsl"

layout(constant_id = 0) const uint ROWS = 1;
layout(constant_id = 1) const bool B_IS_K_BY_N = false;
layout(constant_id = 2) const uint UNROLL = 1;

#define Partial vec4
Partial combine(Partial a, Partial b) { return a + b; }

#include "lib/team.glsl"

// B's block at four depths and four columns, as one vector for each depth.
mat4 load_block(uint start, uint depth, uint column) {
    mat4 block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (!B_IS_K_BY_N) block[i] = b_load4(start + min(column + i, p.n - 1) * p.b_strides[2] + depth);
        else block[i] = depth + i < p.k ? b_load4(start + (depth + i) * p.b_strides[2] + column) : vec4(0);
    }
    return B_IS_K_BY_N ? block : transpose(block);
}

void run() {
    uint quads = ceil_div(p.n, 4), column = team_index() * 4, batch = 0, start = p.b_offset;
    if (team_index() >= quads) {  // a small product should not wait for these divisions
        column = team_index() % quads * 4;
        batch = min(team_index() / quads, p.batches - 1);
        start += batch / p.inner_batches * p.b_strides[0] + batch % p.inner_batches * p.b_strides[1];
    }

    float touched = touch_sink(batch * ROWS, column);
    vec4 sums[ROWS];
    [[unroll]] for (uint row = 0; row < ROWS; row++) sums[row] = vec4(0);
    for (uint first = team_member() * 4; first < p.k; first += UNROLL * TEAM_SIZE * 4) {
        [[unroll]] for (uint turn = 0; turn < UNROLL; turn++) {
            // Turns beyond K repeat the first rather than branching, so that all loads overlap.
            uint wanted = first + turn * TEAM_SIZE * 4, depth = wanted < p.k ? wanted : first;
            mat4 block = load_block(start, depth, column);
            [[unroll]] for (uint row = 0; row < ROWS; row++) {
                vec4 product = block * fetch4(batch * ROWS + row, depth, p.k, 0);
                sums[row] += wanted < p.k ? product : vec4(0);
            }
        }
    }
    sums[0].x += zero_after(touched);
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        vec4 total = team_reduce(sums[row]);
        if (team_index() < quads * p.batches) emit4_together(batch * ROWS + row, column, p.n, total, team_member(), TEAM_SIZE);
    }
}

#version 450
// Transposes tiles through shared memory, so that both reads and writes are contiguous.
// The source is [batch, height] by width, and the sink [batch, width] by height.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint batches, height, width;
    uint chain[29];
} p;

#include "chain/chain.glsl"

layout(constant_id = 0) const uint TILE = 32;
const uint QUADS = TILE / 4;

shared float tile[TILE * (TILE + 1)];  // the spare column avoids bank conflicts

void run() {
    uint across = ceil_div(p.width, TILE), down = ceil_div(p.height, TILE);
    uint batch = group_index() / (across * down);
    if (batch >= p.batches) return;
    uint left = group_index() % across * TILE, top = group_index() / across % down * TILE;
    uint inner = invocation_index() % QUADS * 4, first = invocation_index() / QUADS;

    [[unroll]] for (uint pass = 0; pass < TILE; pass += GROUP_SIZE / QUADS) {
        uint outer = first + pass;
        uint row = min(top + outer, p.height - 1), column = min(left + inner, (p.width - 1) & ~3u);
        vec4 values = fetch4(batch * p.height + row, column, p.width, 0);
        [[unroll]] for (uint i = 0; i < 4; i++) tile[outer * (TILE + 1) + inner + i] = values[i];
    }
    barrier();
    [[unroll]] for (uint pass = 0; pass < TILE; pass += GROUP_SIZE / QUADS) {
        uint outer = first + pass;
        vec4 values;
        [[unroll]] for (uint i = 0; i < 4; i++) values[i] = tile[(inner + i) * (TILE + 1) + outer];
        if (left + outer < p.width && top + inner < p.height) {
            emit4(batch * p.width + left + outer, top + inner, p.height, values);
        }
    }
}

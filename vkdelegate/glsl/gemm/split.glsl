// Adds up a tile whose K is split over several workgroups. Each leaves its sums in the scratch buffer
// and counts itself. The last one adds them in the order of K, so the bits do not depend on which it is.

layout(constant_id = 21) const uint SPLITS = 2;

layout(binding = 3) coherent buffer counters_Words { uint counters_words[]; };  // 0 between launches
layout(binding = 14) nonprivate buffer scratch_Quads { vec4 scratch_quads[]; };

uint partial_at(uint group, uint row) { return (group * TILE_M + row) * QUADS + invocation_index() % QUADS; }

bool is_last_to_arrive(uint tile) {
    memoryBarrier(gl_ScopeQueueFamily, gl_StorageSemanticsBuffer, gl_SemanticsRelease | gl_SemanticsMakeAvailable);
    barrier();
    if (invocation_index() == 0) tiles[0].x = atomicAdd(counters_words[tile], 1u);
    barrier();
    if (tiles[0].x != SPLITS - 1) return false;
    memoryBarrier(gl_ScopeQueueFamily, gl_StorageSemanticsBuffer, gl_SemanticsAcquire | gl_SemanticsMakeVisible);
    if (invocation_index() == 0) counters_words[tile] = 0;
    return true;
}

void finish_tile() {
    uint count = p.batches * ceil_div(p.m, TILE_M) * ceil_div(p.n, TILE_N);
    uint split = quotient(group_index(), count), tile = group_index() - split * count;
    uint column = first_n + invocation_index() % QUADS * 4;
    if (!is_last_to_arrive(tile) || column >= p.n) return;

    // The loads of a batch overlap. Rows beyond the edge repeat the last one.
    const uint ROWS = (TILE_M + ROW_STEP - 1) / ROW_STEP, MOST = SPLITS > 8 ? 2 : 4, AT_ONCE = ROWS < MOST ? ROWS : MOST;
    uint end = min(TILE_M, p.m - first_m);
    [[dont_unroll]] for (uint first = invocation_index() / QUADS; first < end; first += AT_ONCE * ROW_STEP) {
        vec4 totals[AT_ONCE];
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            uint row = min(first + i * ROW_STEP, end - 1);
            totals[i] = scratch_quads[partial_at(tile, row)];
            [[unroll]] for (uint part = 1; part < SPLITS; part++) totals[i] += scratch_quads[partial_at(part * count + tile, row)];
        }
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            uint row = first + i * ROW_STEP;
            if (row < end) emit4(first_sink_row - split * p.batches * p.m + first_m + row, column, p.n, totals[i]);
        }
    }
}

#version 450
// Merges sorted runs of distinct integers, `ways` at a time: a key goes where the count of lesser keys says.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, columns, run_length, ways;
    uint chain[28];
} p;

#include "chain/chain.glsl"

uint count_less(Long key, uint row, uint start, uint end) {
    uint low = start;
    while (low < end) {
        uint middle = low + (end - low) / 2;
        if (is_less(fetch_long(row, middle), key)) low = middle + 1;
        else end = middle;
    }
    return low - start;
}

void run() {
    uint index = group_index() * GROUP_SIZE + invocation_index();
    uint row = index / p.columns, column = index % p.columns;
    if (row >= p.rows) return;
    Long key = fetch_long(row, column);
    uint own = column - column % p.run_length, first = column - column % (p.run_length * p.ways);
    uint end = min(first + p.run_length * p.ways, p.columns), place = first + column - own;
    for (uint start = first; start < end; start += p.run_length) {
        if (start != own) place += count_less(key, row, start, min(start + p.run_length, end));
    }
    emit_long(row, place, key);
}

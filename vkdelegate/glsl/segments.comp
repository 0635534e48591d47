#version 450
// Folds rows of the source into the rows of `totals` that their keys name. Equal keys must be
// neighbours: the first of a run folds all of it in order, so the result needs no atomics.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, columns;
    uint first_key, key_count;  // the keys that `totals` holds; any other is passed over
    uint keys_offset, totals_offset;
    uint chain[26];
} p;

INPUT(0, keys)
OUTPUT(1, totals)

#include "chain/chain.glsl"

const uint SUM = 0, PRODUCT = 1, MAXIMUM = 2, MINIMUM = 3, REPLACE = 4;
layout(constant_id = 0) const uint OPERATION = SUM;
layout(constant_id = 1) const bool ON_FLOATS = true;

uint key_of(uint row) { return keys_load_long(p.keys_offset + row).x; }

float fold(float total, float value) {
    if (OPERATION == SUM) return total + value;
    if (OPERATION == PRODUCT) return total * value;
    if (OPERATION == MAXIMUM) return float_maximum(total, value);
    return OPERATION == MINIMUM ? float_minimum(total, value) : value;
}

Long fold_long(Long total, Long value) {
    if (OPERATION == SUM) return long_add(total, value);
    if (OPERATION == PRODUCT) return long_multiply(total, value);
    if (OPERATION == MAXIMUM) return long_maximum(total, value);
    return OPERATION == MINIMUM ? long_minimum(total, value) : value;
}

void run() {
    const uint lanes = ON_FLOATS ? SOURCE_WIDTH : 1;
    uint index = (group_index() * GROUP_SIZE + invocation_index()) * lanes;
    uint row = index / p.columns, column = index % p.columns;
    if (row >= p.rows) return;
    uint key = key_of(row);
    if (row > 0 && key_of(row - 1) == key) return;

    // A run that is passed over is still fetched, since that is what checks its indices.
    bool is_held = key - p.first_key < p.key_count;
    uint place = p.totals_offset + (is_held ? key - p.first_key : 0) * p.columns + column;
    if (ON_FLOATS) {
        vec4 total = vec4(0);
        [[unroll]] for (uint i = 0; i < lanes; i++) total[i] = totals_load(place + i);
        for (; row < p.rows && key_of(row) == key; row++) {
            vec4 values = fetch_vector(row, column);
            [[unroll]] for (uint i = 0; i < lanes; i++) total[i] = fold(total[i], values[i]);
        }
        if (!is_held) return;
        [[unroll]] for (uint i = 0; i < lanes; i++) totals_store(place + i, total[i]);
    } else {
        Long total = totals_load_long(place);
        for (; row < p.rows && key_of(row) == key; row++) total = fold_long(total, fetch_long(row, column));
        if (is_held) totals_store_long(place, total);
    }
}

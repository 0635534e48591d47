// Lets a kernel read through a source chain and write through a sink chain: element-wise code
// that the runtime links in, made of calls to the functions that this file includes.
// The push constants must be declared first, as `p`, and end with the array `chain`.

#include "chain/operands.glsl"
#include "chain/longs.glsl"
#include "chain/floats.glsl"
#include "chain/division.glsl"
#include "chain/exponentials.glsl"
#include "chain/angles.glsl"
#include "chain/activations.glsl"
#include "chain/random.glsl"

// How many columns one run of each chain handles: 4 or 1.
layout(constant_id = 93) const uint SOURCE_WIDTH = 1;
layout(constant_id = 94) const uint SINK_WIDTH = 1;

// The build defines this. It keeps everything above from being dropped as unused.
void keep_vocabulary();

// Linking replaces the bodies of these five.
vec4 fetch_vector(uint row, uint column) { keep_vocabulary(); return vec4(0); }
Long fetch_long(uint row, uint column) { keep_vocabulary(); return Long(0); }
void emit_vector(uint row, uint column, vec4 values) { keep_vocabulary(); }
void emit_long(uint row, uint column, Long value) { keep_vocabulary(); }
void finish() { keep_vocabulary(); }

// The kernel defines this.
void run();

void main() {
    run();
    finish();
}

// Four columns from a multiple of four, which must be inside. Any beyond `columns` are `padding`.
vec4 fetch4(uint row, uint column, uint columns, float padding) {
    if (SOURCE_WIDTH == 4) return fetch_vector(row, column);
    // Components beyond the edge repeat the last column rather than branching, so that the loads overlap.
    vec4 values;
    [[unroll]] for (uint i = 0; i < 4; i++) values[i] = fetch_vector(row, min(column + i, columns - 1)).x;
    return mix(vec4(padding), values, lessThan(column + uvec4(0, 1, 2, 3), uvec4(columns)));
}

void emit4(uint row, uint column, uint columns, vec4 values) {
    if (SINK_WIDTH == 4) {
        emit_vector(row, column, values);
        return;
    }
    for (uint i = 0; i < min(4, columns - column); i++) {
        emit_vector(row, column + i, values);
        values = values.yzwx;
    }
}

// The same, by `members` invocations that all have the values. Lone columns then go side by side.
void emit4_together(uint row, uint column, uint columns, vec4 values, uint member, uint members) {
    if (SINK_WIDTH == 4 || members < 4) {
        if (member == 0) emit4(row, column, columns, values);
    } else if (member < min(4, columns - column)) {
        emit_vector(row, column + member, vec4(values[member]));
    }
}

#version 450
#pragma variant SUBGROUPS
// Reduces each row of the source, or each of its `parts`, to one value or to that value's column.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, columns, parts, part_length;
    uint chain[28];
} p;

#include "chain/chain.glsl"

const uint SUM = 0, PRODUCT = 1, MAXIMUM = 2, MINIMUM = 3;
layout(constant_id = 0) const uint OPERATION = SUM;
layout(constant_id = 1) const bool ON_FLOATS = true;
layout(constant_id = 2) const bool WANTS_COLUMN = false;

// A float's bits or a Long, then the column that it came from.
#define Partial uvec3
const uint NO_COLUMN = ~0u;

Partial identity() {
    float real = OPERATION == SUM ? 0 : OPERATION == PRODUCT ? 1 : OPERATION == MAXIMUM ? MINUS_INFINITY : INFINITY;
    Long whole = OPERATION == MAXIMUM ? Long(0, 1u << 31) : OPERATION == MINIMUM ? Long(~0u, ~0u >> 1) : Long(OPERATION, 0);
    return Partial(ON_FLOATS ? Long(floatBitsToUint(real), 0) : whole, NO_COLUMN);
}

// NaN beats every number, as in PyTorch.
bool beats(Partial a, Partial b) {
    if (!ON_FLOATS) return OPERATION == MAXIMUM ? is_less(b.xy, a.xy) : is_less(a.xy, b.xy);
    float x = uintBitsToFloat(a.x), y = uintBitsToFloat(b.x);
    return !is_nan(y) && (is_nan(x) || (OPERATION == MAXIMUM ? is_below(y, x) : is_below(x, y)));
}

Partial combine(Partial a, Partial b) {
    if (OPERATION == MAXIMUM || OPERATION == MINIMUM) {
        return beats(b, a) || (WANTS_COLUMN && !beats(a, b) && b.z < a.z) ? b : a;
    }
    if (!ON_FLOATS) return Partial(OPERATION == SUM ? long_add(a.xy, b.xy) : long_multiply(a.xy, b.xy), 0);
    float x = uintBitsToFloat(a.x), y = uintBitsToFloat(b.x);
    return Partial(floatBitsToUint(OPERATION == SUM ? x + y : x * y), 0, 0);
}

#include "lib/team.glsl"

void run() {
    uint row = team_index() / p.parts, part = team_index() % p.parts;
    uint end = row < p.rows ? min((part + 1) * p.part_length, p.columns) : 0;
    const uint lanes = ON_FLOATS ? SOURCE_WIDTH : 1;

    Partial total = identity();
    for (uint column = part * p.part_length + team_member() * lanes; column < end; column += TEAM_SIZE * lanes) {
        if (ON_FLOATS) {
            uvec4 bits = floatBitsToUint(fetch_vector(row, column));
            [[unroll]] for (uint i = 0; i < lanes; i++) total = combine(total, Partial(bits[i], 0, column + i));
        } else {
            total = combine(total, Partial(fetch_long(row, column), column));
        }
    }
    total = team_reduce(total);

    if (row >= p.rows || team_member() != 0) return;
    if (ON_FLOATS && !WANTS_COLUMN) emit_vector(team_index(), 0, vec4(uintBitsToFloat(total.x)));
    else emit_long(team_index(), 0, WANTS_COLUMN ? Long(total.z, 0) : total.xy);
}

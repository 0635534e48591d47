#version 450
// Gives each element of a row the total of those up to it. A team walks the row a tile at a time.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, columns;
    uint chain[30];
} p;

#include "chain/chain.glsl"

const uint SUM = 0, PRODUCT = 1, MAXIMUM = 2, MINIMUM = 3;
layout(constant_id = 0) const uint OPERATION = SUM;
layout(constant_id = 1) const bool ON_FLOATS = true;

// A float's bits or a Long.
#define Partial uvec2

Partial combine(Partial a, Partial b) {
    if (!ON_FLOATS) {
        if (OPERATION == SUM) return long_add(a, b);
        if (OPERATION == PRODUCT) return long_multiply(a, b);
        return OPERATION == MAXIMUM ? long_maximum(a, b) : long_minimum(a, b);
    }
    float x = uintBitsToFloat(a.x), y = uintBitsToFloat(b.x);
    float extreme = OPERATION == MAXIMUM ? float_maximum(x, y) : float_minimum(x, y);
    return Partial(floatBitsToUint(OPERATION == SUM ? x + y : OPERATION == PRODUCT ? x * y : extreme), 0);
}

#include "lib/team.glsl"

const uint NEIGHBOUR = INTERLEAVED ? TEAMS : 1;  // the distance between members of a team

// A member's four elements. Those beyond the row's end only ever reach totals that are not stored.
Partial held[4];

void fetch(uint row, uint column) {
    uvec4 bits = ON_FLOATS ? floatBitsToUint(fetch4(row, column, p.columns, 0)) : uvec4(0);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        held[i] = ON_FLOATS ? Partial(bits[i], 0) : fetch_long(row, min(column + i, p.columns - 1));
    }
}

void emit(uint row, uint column) {
    if (ON_FLOATS) {
        emit4(row, column, p.columns, uintBitsToFloat(uvec4(held[0].x, held[1].x, held[2].x, held[3].x)));
        return;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (column + i < p.columns) emit_long(row, column + i, held[i]);
    }
}

void precede_with(Partial earlier) {
    [[unroll]] for (uint i = 0; i < 4; i++) held[i] = combine(earlier, held[i]);
}

// Extends what each member holds back to the tile's start. Gives the tile's total.
Partial scan_tile() {
    [[unroll]] for (uint i = 1; i < 4; i++) held[i] = combine(held[i - 1], held[i]);
    if (TEAM_SIZE == 1) return held[3];
    uint self = invocation_index(), member = team_member();
    Partial total = held[3];
    [[dont_unroll]] for (uint distance = 1; distance <= TEAM_SIZE; distance *= 2) {
        barrier();
        partials[self] = total;
        barrier();
        if (member >= distance) total = combine(partials[self - distance * NEIGHBOUR], total);
    }
    if (member > 0) precede_with(partials[self - NEIGHBOUR]);
    return partials[self + (TEAM_SIZE - 1 - member) * NEIGHBOUR];
}

void run() {
    uint row = team_index();
    Partial carry = Partial(0);
    held = Partial[4](carry, carry, carry, carry);
    for (uint start = 0; start < p.columns; start += 4 * TEAM_SIZE) {
        uint column = start + 4 * team_member();
        bool is_inside = row < p.rows && column < p.columns;
        if (is_inside) fetch(row, column);
        Partial total = scan_tile();
        if (start > 0) precede_with(carry);
        carry = start > 0 ? combine(carry, total) : total;
        if (is_inside) emit(row, column);
    }
}

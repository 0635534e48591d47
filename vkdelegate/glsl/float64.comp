#version 450
// Arithmetic on the bits of float64, which few GPUs have. A row of the source holds the operands of
// one result, or the terms of `parts` sums or products. The variants only spare drivers much dead code.
#pragma variant POWERS
#pragma variant ANGLES
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, columns, parts;
    uint chain[29];
} p;

#include "chain/chain.glsl"
#include "float64/arithmetic.glsl"
#include "float64/functions.glsl"

// The numbers of kernels/float64.py. The roundings are in the order of their directions.
const uint SUM = 0, PRODUCT = 1, DOT = 2, DIVIDE = 3, FMOD = 4, POW = 5, ATAN2 = 6, HYPOT = 7, SQRT = 8;
const uint EXP = 9, EXPM1 = 10, LOG = 11, LOG1P = 12, SIN = 13, COS = 14, TANH = 15, ROUND = 16;
const uint FROM_FLOAT = 20, FROM_LONG = 21, TO_FLOAT = 22, TO_LONG = 23;
layout(constant_id = 0) const uint OPERATION = SUM;

bool is_infinity(Long bits) { return bits.x == 0 && bits.y << 1 == 0xFFE00000u; }
Real operand(uint row, uint column) { return decoded(fetch_long(row, column), 52); }

// A dot product has its factors side by side.
Real term(uint row, uint index) {
    return OPERATION == DOT ? times(operand(row, 2 * index), operand(row, 2 * index + 1)) : operand(row, index);
}

Real total(uint row, uint part) {
    Real result = OPERATION == PRODUCT ? ONE : zero(true);
    [[dont_unroll]] for (uint index = part; index < p.columns / (OPERATION == DOT ? 2 : 1); index += p.parts) {
        Real next = term(row, index);
        result = OPERATION == PRODUCT ? times(result, next) : plus(result, next);
    }
    return result;
}

Real evaluate(uint row, uint part) {
#if !defined(POWERS) && !defined(ANGLES)
    if (OPERATION <= DOT) return total(row, part);
    if (OPERATION == FROM_FLOAT) return from_float(fetch_vector(row, 0).x);
    if (OPERATION == FROM_LONG) return from_long(fetch_long(row, 0));
#endif
    Real x = operand(row, 0), y = OPERATION < SQRT ? operand(row, 1) : x;
#if defined(POWERS)
    if (OPERATION == POW) return raised(x, y);
    if (OPERATION == TANH) return hyperbolic_tangent(x);
    if (OPERATION == EXP || OPERATION == EXPM1) return exponential(x, OPERATION == EXPM1);
    if (OPERATION == LOG || OPERATION == LOG1P) {
        Real other = plus(x, signed_as(ONE, OPERATION == LOG));
        return logarithm(OPERATION == LOG ? x : other, OPERATION == LOG ? other : x);
    }
    if (OPERATION == HYPOT && (is_infinity(fetch_long(row, 0)) || is_infinity(fetch_long(row, 1)))) {
        is_invalid = false;  // even beside a NaN
        return endless(false);
    }
    return square_root(OPERATION == HYPOT ? plus(times(x, x), times(y, y)) : x);
#elif defined(ANGLES)
    return OPERATION == ATAN2 ? angle_of(x, y) : sine(x, OPERATION - SIN);
#else
    if (OPERATION == DIVIDE) return over(x, y);
    if (OPERATION == FMOD) return modulo(x, y);
    return OPERATION < FROM_FLOAT ? whole(x, OPERATION - ROUND) : x;
#endif
}

void run() {
    uint index = group_index() * GROUP_SIZE + invocation_index();
    if (index >= p.rows * p.parts) return;
    Real result = evaluate(index / p.parts, index % p.parts);
    if (OPERATION == TO_FLOAT) emit_vector(index, 0, vec4(uintBitsToFloat(encoded(result, 23).x)));
    else emit_long(index, 0, OPERATION == TO_LONG ? to_long(result) : encoded(result, 52));
}

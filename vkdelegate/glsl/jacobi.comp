#version 450
// Rotates pairs of a small matrix's columns until all are orthogonal, with one invocation for each pair.
// Only the first ROWS of each column count. The rest start as the identity, and so gather the rotations.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint matrices;
    uint chain[31];
} p;

#include "chain/chain.glsl"

layout(constant_id = 0) const uint ROWS = 4;
layout(constant_id = 1) const uint COLUMNS = 4;
layout(constant_id = 2) const uint TEAMS = 1;
const uint PAIRS = (COLUMNS + 1) / 2, LENGTH = ROWS + COLUMNS, PITCH = LENGTH | 1;
const uint MOST_SWEEPS = 40;  // far more than any matrix needs
const float NEGLIGIBLE = 1e-28;  // as a squared length, where the largest element is near 1

shared float cells[TEAMS * COLUMNS * PITCH];
shared uint sweeps_needed;
#define CELL(column, row) cells[(first_column + (column)) * PITCH + (row)]

uint first_column;

bool rotate(uint left, uint right) {
    vec3 sums = vec3(0);
    for (uint row = 0; row < ROWS; row++) {
        vec2 pair = vec2(CELL(left, row), CELL(right, row));
        sums += pair.xyx * pair.xyy;
    }
    if (min(sums.x, sums.y) < NEGLIGIBLE || abs(sums.z) <= 2e-7 * sqrt(sums.x) * sqrt(sums.y)) return false;
    float gap = sums.y - sums.x, twice = 2 * sums.z;
    float tangent = twice / (gap + float_copysign(float_hypot(gap, twice), gap));
    // As changes to the columns, so that a cosine which rounds to 1 does not lengthen them.
    float secant = float_sqrt(1 + tangent * tangent), sine = tangent / secant, half_tangent = tangent / (1 + secant);
    for (uint row = 0; row < LENGTH; row++) {
        float a = CELL(left, row), b = CELL(right, row);
        CELL(left, row) = a - sine * (b + half_tangent * a);
        CELL(right, row) = b + sine * (a - half_tangent * b);
    }
    return true;
}

void run() {
    uint team = invocation_index() / PAIRS, pair = invocation_index() % PAIRS, matrix = group_index() * TEAMS + team;
    bool is_working = team < TEAMS && matrix < p.matrices;
    first_column = team * COLUMNS;
    for (uint column = pair; is_working && column < COLUMNS; column += PAIRS) {
        for (uint row = 0; row < ROWS; row += 4) {
            vec4 values = fetch4(matrix * COLUMNS + column, row, ROWS, 0);
            for (uint i = 0; i < min(4, ROWS - row); i++) CELL(column, row + i) = values[i];
        }
        for (uint row = 0; row < COLUMNS; row++) CELL(column, ROWS + row) = float(row == column);
    }
    if (invocation_index() == 0) sweeps_needed = 1;
    barrier();
    // As in a round-robin tournament, the last column stays while the others go round.
    const uint ROUNDS = 2 * PAIRS - 1;
    [[dont_unroll]] for (uint sweep = 0; sweep < min(sweeps_needed, MOST_SWEEPS); sweep++) {
        bool has_rotated = false;
        [[dont_unroll]] for (uint turn = 0; turn < ROUNDS; turn++) {
            uint left = (turn + pair) % ROUNDS, right = pair == 0 ? ROUNDS : (turn + ROUNDS - pair) % ROUNDS;
            if (is_working && right < COLUMNS && rotate(left, right)) has_rotated = true;
            barrier();
        }
        if (has_rotated) atomicMax(sweeps_needed, sweep + 2);
        barrier();
    }
    for (uint column = pair; is_working && column < COLUMNS; column += PAIRS) {
        for (uint row = 0; row < LENGTH; row += 4) {
            uvec4 i = min(row + uvec4(0, 1, 2, 3), LENGTH - 1);
            vec4 values = vec4(CELL(column, i.x), CELL(column, i.y), CELL(column, i.z), CELL(column, i.w));
            emit4(matrix * COLUMNS + column, row, LENGTH, values);
        }
    }
}

#version 450
// Reflects a small matrix until it is upper triangular, as LAPACK does, with one invocation for each
// column. Further columns start as the identity, and so gather the reflections.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint matrices;
    uint chain[31];
} p;

#include "chain/chain.glsl"

layout(constant_id = 0) const uint ROWS = 4;
layout(constant_id = 1) const uint COLUMNS = 4;
const uint WIDTH = COLUMNS + ROWS, TEAMS = GROUP_SIZE / WIDTH, PITCH = ROWS | 1;

shared float cells[GROUP_SIZE * PITCH];
#define CELL(column, row) cells[(first_column + (column)) * PITCH + (row)]

uint first_column, own;
float diagonal;  // of the own column, whose cells the others still read

void reflect_at(uint step) {
    float head = CELL(step, step), below = 0;
    for (uint row = step + 1; row < ROWS; row++) below = max(below, abs(CELL(step, row)));
    if (own == step) diagonal = head;
    if (below < 1e-37) return;
    // In units of the largest element, so that no square overflows or vanishes.
    float largest = max(below, abs(head)), unit = 1 / largest, squares = 0, product = 0;
    for (uint row = step + 1; row < ROWS; row++) {
        float element = CELL(step, row) * unit;
        squares += element * element;
        product += element * CELL(own, row);
    }
    head *= unit;
    float size = float_copysign(float_sqrt(head * head + squares), head), lead = head + size;
    if (own == step) {
        diagonal = -size * largest;
        return;
    }
    float share = float_true_divide(product + lead * CELL(own, step), size * lead);
    CELL(own, step) -= share * lead;
    for (uint row = step + 1; row < ROWS; row++) CELL(own, row) -= share * (CELL(step, row) * unit);
}

void run() {
    uint team = invocation_index() / WIDTH, matrix = group_index() * TEAMS + team;
    bool is_working = team < TEAMS && matrix < p.matrices;
    first_column = team * WIDTH;
    own = invocation_index() % WIDTH;
    for (uint row = 0; is_working && row < ROWS; row += 4) {
        vec4 values = vec4(equal(row + uvec4(0, 1, 2, 3), uvec4(own - COLUMNS)));
        if (own < COLUMNS) values = fetch4(matrix * COLUMNS + own, row, ROWS, 0);
        for (uint i = 0; i < min(4, ROWS - row); i++) CELL(own, row + i) = values[i];
    }
    [[dont_unroll]] for (uint step = 0; step < min(ROWS, COLUMNS); step++) {
        barrier();
        if (is_working && own >= step) reflect_at(step);
    }
    for (uint row = 0; is_working && row < ROWS; row += 4) {
        vec4 values;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint at = min(row + i, ROWS - 1);
            values[i] = own >= COLUMNS || at < own ? CELL(own, at) : at == own ? diagonal : 0;
        }
        emit4(matrix * WIDTH + own, row, ROWS, values);
    }
}

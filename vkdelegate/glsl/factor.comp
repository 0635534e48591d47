#version 450
// Factors small matrices in shared memory, with one invocation for each row: LU with partial pivoting,
// or Cholesky. kernels/factors.py describes the results.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint matrices;
    uint chain[31];
} p;

#include "chain/chain.glsl"

layout(constant_id = 0) const uint ORDER = 4;
layout(constant_id = 1) const bool IS_CHOLESKY = false;
const uint TEAMS = GROUP_SIZE / ORDER, PITCH = ORDER | 1;  // an odd pitch spreads a column over the banks

shared float cells[GROUP_SIZE * PITCH];
#define CELL(row, column) cells[(first_row + (row)) * PITCH + (column)]

uint first_row, own;
bool is_working;
uint failure = 0;  // the first step that had no pivot, from 1
uint swapped_with = 0, destination;  // the row that step `own` chose, and where row `own` has gone since
float parity = 1;

uint largest_below(uint step) {
    uint best = step, size = 0;
    for (uint row = step; row < ORDER; row++) {
        uint bits = floatBitsToUint(CELL(row, step)) & 0x7FFFFFFFu;
        if (bits > size) best = row, size = bits;
    }
    return best;
}

// Not fused, so that equal rows cancel exactly, on every device.
void subtract_multiple(float factor, float value, uint column) {
    precise float rest = CELL(own, column) - factor * value;
    CELL(own, column) = rest;
}

void eliminate(uint step) {
    uint chosen = is_working ? largest_below(step) : step;
    barrier();
    if (is_working) {
        float held = CELL(step, own);
        CELL(step, own) = CELL(chosen, own);
        CELL(chosen, own) = held;
    }
    if (own == step) swapped_with = chosen;
    if (chosen != step) parity = -parity;
    destination = destination == step ? chosen : destination == chosen ? step : destination;
    barrier();
    if (!is_working) return;
    float pivot = CELL(step, step);
    if (is_zero(pivot)) {
        if (failure == 0) failure = step + 1;
    } else if (own > step) {
        float factor = CELL(own, step) = float_true_divide(CELL(own, step), pivot);
        for (uint column = step + 1; column < ORDER; column++) subtract_multiple(factor, CELL(step, column), column);
    }
}

void take_root(uint step) {
    float square = is_working ? CELL(step, step) : 1;
    if (failure == 0 && (is_nan(square) || is_zero(square) || has_sign(square))) failure = step + 1;
    bool goes_on = is_working && failure == 0 && own >= step;
    barrier();
    if (goes_on) {
        float root = float_sqrt(square);
        CELL(own, step) = own == step ? root : float_true_divide(CELL(own, step), root);
    }
    barrier();
    for (uint column = step + 1; goes_on && column <= own; column++) {
        subtract_multiple(CELL(own, step), CELL(column, step), column);
    }
}

void run() {
    uint team = invocation_index() / ORDER, matrix = group_index() * TEAMS + team;
    first_row = team * ORDER;
    destination = own = invocation_index() % ORDER;
    is_working = team < TEAMS && matrix < p.matrices;
    for (uint column = 0; is_working && column < ORDER; column += 4) {
        vec4 values = fetch4(matrix * ORDER + own, column, ORDER, 0);
        for (uint i = 0; i < min(4, ORDER - column); i++) CELL(own, column + i) = values[i];
    }
    [[dont_unroll]] for (uint step = 0; step < ORDER; step++) {
        barrier();
        if (IS_CHOLESKY) take_root(step);
        else eliminate(step);
    }
    for (uint column = 0; is_working && column < ORDER + 4; column += 4) {
        vec4 values, notes = vec4(swapped_with, destination, failure, parity);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint at = column + i;
            values[i] = at >= ORDER ? notes[(at - ORDER) % 4] : IS_CHOLESKY && at > own ? 0 : CELL(own, at);
        }
        emit4(matrix * ORDER + own, column, ORDER + 4, values);
    }
}

#version 450
// Flash attention for any device. Eight invocations share a query: each scores four keys of a
// tile, and then sums its share of the value columns. Operands pass through in slices of SLICE quads.
#include "lib/common.glsl"
#include "attention/operands.glsl"

const uint TEAM = TILE_KEYS / 4, SLICE = 16, PITCH = SLICE + 1;
const uint VALUE_SLICES = (VALUE_WIDTH / 4 + SLICE - 1) / SLICE, OWN_QUADS = SLICE / TEAM;

shared vec4 query_slice[TILE_QUERIES * PITCH];
shared vec4 operand_slice[TILE_KEYS * PITCH];
shared vec4 shared_scores[TILE_QUERIES * (TEAM + 1)];

uint row, member;

vec4 score_keys(uint first_key) {
    vec4 scores = vec4(0);
    for (uint first_quad = 0; first_quad < KEY_WIDTH / 4; first_quad += SLICE) {
        uint quad = invocation_index() % SLICE, column = min((first_quad + quad) * 4, KEY_WIDTH - 4);
        barrier();
        if (first_key == start_key || KEY_WIDTH / 4 > SLICE) {
            [[unroll]] for (uint first = 0; first < TILE_QUERIES; first += GROUP_SIZE / SLICE) {
                uint at = first + invocation_index() / SLICE, query = min(first_query + at, p.queries - 1);
                query_slice[at * PITCH + quad] = query_load4(query_start + query * p.query_strides[2] + column);
            }
        }
        [[unroll]] for (uint first = 0; first < TILE_KEYS; first += GROUP_SIZE / SLICE) {
            uint at = first + invocation_index() / SLICE, key = min(first_key + at, end_key - 1);
            // Neighbouring members read neighbouring rows.
            operand_slice[(at % 4 * TEAM + at / 4) * PITCH + quad] = key_load4(key_start + key * p.key_strides[2] + column);
        }
        barrier();
        for (uint step = 0; step < min(SLICE, KEY_WIDTH / 4 - first_quad); step++) {
            vec4 query = query_slice[row * PITCH + step];
            [[unroll]] for (uint i = 0; i < 4; i++) scores[i] += dot(query, operand_slice[(i * TEAM + member) * PITCH + step]);
        }
    }
    vec4 bias = score_bias(first_query + row, first_key + member * 4);
    [[unroll]] for (uint i = 0; i < 4; i++) scores[i] = biased(scores[i] * (p.scale * LOG2_E), bias[i]);
    return scores;
}

void share_values(uint first_key, uint slice) {
    uint quad = invocation_index() % SLICE, column = min((slice * SLICE + quad) * 4, VALUE_WIDTH - 4);
    barrier();
    [[unroll]] for (uint first = 0; first < TILE_KEYS; first += GROUP_SIZE / SLICE) {
        uint at = first + invocation_index() / SLICE, key = first_key + at;
        operand_slice[at * PITCH + quad] = key < end_key ? value_load4(value_start + key * p.value_strides[2] + column) : vec4(0);
    }
    barrier();
}

void run() {
    if (!locate_tile()) return;
    row = invocation_index() / TEAM;
    member = invocation_index() % TEAM;
    float highest = LOWEST, total = 0;
    vec4 results[VALUE_SLICES * OWN_QUADS];
    [[unroll]] for (uint i = 0; i < VALUE_SLICES * OWN_QUADS; i++) results[i] = vec4(0);

    for (uint first_key = start_key; first_key < end_key; first_key += TILE_KEYS) {
        vec4 scores = score_keys(first_key);
        shared_scores[row * (TEAM + 1) + member] = scores;
        barrier();
        vec4 most = vec4(highest);
        [[unroll]] for (uint i = 0; i < TEAM; i++) most = max(most, shared_scores[row * (TEAM + 1) + i]);
        float raised = max(max(most.x, most.y), max(most.z, most.w)), shrink = exp2(highest - raised);
        highest = raised;
        total *= shrink;
        barrier();
        shared_scores[row * (TEAM + 1) + member] = exp2(scores - highest);

        [[unroll]] for (uint slice = 0; slice < VALUE_SLICES; slice++) {
            share_values(first_key, slice);
            [[unroll]] for (uint i = 0; i < OWN_QUADS; i++) results[slice * OWN_QUADS + i] *= shrink;
            for (uint other = 0; other < TEAM; other++) {
                vec4 weights = shared_scores[row * (TEAM + 1) + other];
                if (slice == 0) total += dot(weights, vec4(1));
                [[unroll]] for (uint at = 0; at < 4 * OWN_QUADS; at++) {
                    uint key = other * 4 + at / OWN_QUADS, i = at % OWN_QUADS;
                    results[slice * OWN_QUADS + i] += weights[at / OWN_QUADS] * operand_slice[key * PITCH + i * TEAM + member];
                }
            }
        }
    }
    [[unroll]] for (uint i = 0; i < VALUE_SLICES * OWN_QUADS; i++) {
        emit_quad(first_query + row, (i * TEAM + member) * 4, results[i] * inverse_total(total));
    }
}

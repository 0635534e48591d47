#version 450
// Flash attention for any device, as two tiled products for each tile of keys: the scores, then the
// weighted values. The invocations form a grid. A team is one row of it, which shares some queries;
// each member keeps every so-manyth quad of their scores, and of their results, in registers.
#include "lib/common.glsl"
#include "lib/grid.glsl"
#include "lib/quads.glsl"
#include "attention/operands.glsl"

QUAD_FETCH(query)
QUAD_FETCH(key)
QUAD_FETCH(value)

layout(constant_id = 10) const uint TEAM = 8;
// What passes through shared memory at a time: quads of each query and key, and keys' values.
layout(constant_id = 11) const uint SLICE = 4;
layout(constant_id = 12) const uint VALUE_KEYS = 16;
// How many quads are multiplied between two turns of a loop.
layout(constant_id = 13) const uint UNROLLED = 1;

const uint TEAMS = GROUP_SIZE / TEAM, DOWN = TILE_QUERIES / TEAMS, ACROSS = TILE_KEYS / 4 / TEAM;
const uint KEY_QUADS = KEY_WIDTH / 4, VALUE_QUADS = VALUE_WIDTH / 4, OWN_QUADS = (VALUE_QUADS + TEAM - 1) / TEAM;
const uint QUERY_LOADS = (TILE_QUERIES * SLICE + GROUP_SIZE - 1) / GROUP_SIZE;
const uint KEY_LOADS = (TILE_KEYS * SLICE + GROUP_SIZE - 1) / GROUP_SIZE;
const uint VALUE_LOADS = (VALUE_KEYS * VALUE_QUADS + GROUP_SIZE - 1) / GROUP_SIZE;

// The left operands are queries, then weights. The right ones are keys, then values.
const uint LEFT_PITCH = TILE_QUERIES + 2, KEY_PITCH = TILE_KEYS + 2;
const uint KEY_SLOTS = SLICE * KEY_PITCH, VALUE_SLOTS = VALUE_KEYS * VALUE_QUADS;
shared vec4 lefts[(SLICE > TILE_KEYS / 4 ? SLICE : TILE_KEYS / 4) * LEFT_PITCH];
shared vec4 rights[KEY_SLOTS > VALUE_SLOTS ? KEY_SLOTS : VALUE_SLOTS];
shared float offers[TILE_QUERIES * (TEAM + 1)];  // one from each member, for each query

uvec4 fetched_queries[QUERY_LOADS], fetched_keys[KEY_LOADS], fetched_values[VALUE_LOADS];
vec4 scores[DOWN * ACROSS], results[DOWN * OWN_QUADS];
float highest[DOWN], totals[DOWN];  // a total is only this member's share

uint own_row(uint i) { return i * TEAMS + grid_place(TEAM).x; }
uint own_quad(uint j) { return j * TEAM + grid_place(TEAM).y; }

// The row and the quad that this invocation moves with its `load`th load.
uvec2 place(uint load, uint quads) {
    if (GROUP_SIZE % quads == 0) return uvec2(invocation_index() / quads + load * (GROUP_SIZE / quads), invocation_index() % quads);
    uint at = load * GROUP_SIZE + invocation_index();
    return uvec2(at / quads, at % quads);
}

#define FETCH(name, row, quad) name##_fetch4(name##_start / 4 + (row) * (p.name##_strides[2] / 4) + (quad))

// Rows and quads beyond the edge repeat the last one.
void fetch_slice(uint first_key, uint first_quad) {
    [[unroll]] for (uint i = 0; i < QUERY_LOADS; i++) {
        uvec2 at = place(i, SLICE);
        fetched_queries[i] = FETCH(query, min(first_query + at.x, p.queries - 1), min(first_quad + at.y, KEY_QUADS - 1));
    }
    // Keys are shared in the order that has neighbouring members read neighbouring slots.
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uvec2 at = place(i, SLICE);
        uint key = first_key + at.x % (TILE_KEYS / 4) * 4 + at.x / (TILE_KEYS / 4);
        fetched_keys[i] = FETCH(key, min(key, end_key - 1), min(first_quad + at.y, KEY_QUADS - 1));
    }
}

vec4 within_width(uint quad, vec4 values) { return KEY_QUADS % SLICE == 0 || quad < KEY_QUADS ? values : vec4(0); }

void share_slice(uint first_quad) {
    [[unroll]] for (uint i = 0; i < QUERY_LOADS; i++) {
        uvec2 at = place(i, SLICE);
        vec4 values = within_width(first_quad + at.y, unpack_quad(fetched_queries[i], query_type));
        if (has_turn(i, TILE_QUERIES * SLICE)) lefts[at.y * LEFT_PITCH + at.x] = values;
    }
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uvec2 at = place(i, SLICE);
        vec4 values = within_width(first_quad + at.y, unpack_quad(fetched_keys[i], key_type));
        if (has_turn(i, TILE_KEYS * SLICE)) rights[at.y * KEY_PITCH + at.x] = values;
    }
}

void fetch_values(uint first_key) {
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uvec2 at = place(i, VALUE_QUADS);
        fetched_values[i] = FETCH(value, min(first_key + at.x, end_key - 1), at.y);
    }
}

void share_values(uint first_key) {
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        vec4 values = first_key + place(i, VALUE_QUADS).x < end_key ? unpack_quad(fetched_values[i], value_type) : vec4(0);
        if (has_turn(i, VALUE_SLOTS)) rights[i * GROUP_SIZE + invocation_index()] = values;
    }
}

void multiply_keys(uint quad) {
    mat4 blocks[ACROSS];
    [[unroll]] for (uint j = 0; j < ACROSS; j++) {
        [[unroll]] for (uint c = 0; c < 4; c++) blocks[j][c] = rights[quad * KEY_PITCH + c * (TILE_KEYS / 4) + own_quad(j)];
        blocks[j] = transpose(blocks[j]);
    }
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        vec4 query = lefts[quad * LEFT_PITCH + own_row(i)];
        [[unroll]] for (uint c = 0; c < 4; c++) {
            [[unroll]] for (uint j = 0; j < ACROSS; j++) scores[i * ACROSS + j] = fma(vec4(query[c]), blocks[j][c], scores[i * ACROSS + j]);
        }
    }
}

// Four keys: the `quad`th four of the tile, whose values begin at the shared row `first`.
void multiply_values(uint quad, uint first) {
    vec4 weights[DOWN];
    [[unroll]] for (uint i = 0; i < DOWN; i++) weights[i] = lefts[quad * LEFT_PITCH + own_row(i)];
    [[unroll]] for (uint c = 0; c < 4; c++) {
        [[unroll]] for (uint j = 0; j < OWN_QUADS; j++) {
            vec4 values = rights[(first + c) * VALUE_QUADS + (VALUE_QUADS % TEAM == 0 ? own_quad(j) : min(own_quad(j), VALUE_QUADS - 1))];
            [[unroll]] for (uint i = 0; i < DOWN; i++) results[i * OWN_QUADS + j] = fma(vec4(weights[i][c]), values, results[i * OWN_QUADS + j]);
        }
    }
}

// Each slice is fetched while the one before it is multiplied, and the last fetches the next tile's first.
void score_keys(uint first_key) {
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) scores[i] = vec4(0);
    [[dont_unroll]] for (uint first_quad = 0; first_quad < KEY_QUADS; first_quad += SLICE) {
        barrier();
        share_slice(first_quad);
        barrier();
        bool is_last = first_quad + SLICE >= KEY_QUADS;
        fetch_slice(is_last ? first_key + TILE_KEYS : first_key, is_last ? 0 : first_quad + SLICE);
        const uint turn = SLICE % UNROLLED == 0 ? UNROLLED : 1;
        [[dont_unroll]] for (uint first = 0; first < SLICE; first += turn) {
            [[unroll]] for (uint quad = 0; quad < turn; quad++) multiply_keys(first + quad);
        }
    }
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) {
        scores[i] = vec4(score_of(scores[i].x), score_of(scores[i].y), score_of(scores[i].z), score_of(scores[i].w));
    }
}

void hide_keys(uint first_key) {
    bool all_are_seen = first_key >= start_key_of(first_query + TILE_QUERIES - 1) && first_key + TILE_KEYS <= end_key_of(first_query);
    if (all_are_seen && !ADDS_TO_EVERY_SCORE) return;
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) {
        vec4 bias = score_bias(first_query + own_row(i / ACROSS), first_key + own_quad(i % ACROSS) * 4);
        [[unroll]] for (uint c = 0; c < 4; c++) scores[i][c] = biased(scores[i][c], bias[c]);
    }
}

uint offer_slot(uint i, uint member) { return own_row(i) * (TEAM + 1) + member; }

// Shares the scores as weights, relative to each query's highest so far.
void weigh_scores() {
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        vec4 most = vec4(highest[i]);
        [[unroll]] for (uint j = 0; j < ACROSS; j++) most = max(most, scores[i * ACROSS + j]);
        offers[offer_slot(i, own_quad(0))] = max(max(most.x, most.y), max(most.z, most.w));
    }
    barrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        float raised = offers[offer_slot(i, 0)];
        [[unroll]] for (uint member = 1; member < TEAM; member++) raised = max(raised, offers[offer_slot(i, member)]);
        float shrink = exp2(highest[i] - raised);
        highest[i] = raised;
        totals[i] *= shrink;
        [[unroll]] for (uint j = 0; j < OWN_QUADS; j++) results[i * OWN_QUADS + j] *= shrink;
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            vec4 weights = exp2(scores[i * ACROSS + j] - raised);
            totals[i] += weights.x + weights.y + weights.z + weights.w;
            lefts[own_quad(j) * LEFT_PITCH + own_row(i)] = weights;
        }
    }
}

void add_values(uint first_key) {
    [[dont_unroll]] for (uint done = 0; done < TILE_KEYS; done += VALUE_KEYS) {
        barrier();
        share_values(first_key + done);
        barrier();
        fetch_values(first_key + done + VALUE_KEYS);
        const uint turn = VALUE_KEYS / 4 % UNROLLED == 0 ? UNROLLED : 1;
        [[dont_unroll]] for (uint first = 0; first < VALUE_KEYS / 4; first += turn) {
            [[unroll]] for (uint quad = 0; quad < turn; quad++) multiply_values(done / 4 + first + quad, (first + quad) * 4);
        }
    }
}

// The results shift through the first row, so that the epilogue's code exists only once a quad.
void emit_results() {
    [[unroll]] for (uint i = 0; i < DOWN; i++) offers[offer_slot(i, own_quad(0))] = totals[i];
    barrier();
    [[dont_unroll]] for (uint i = 0; i < DOWN; i++) {
        float total = 0;
        [[unroll]] for (uint member = 0; member < TEAM; member++) total += offers[offer_slot(i, member)];
        [[unroll]] for (uint j = 0; j < OWN_QUADS; j++) emit_quad(first_query + own_row(i), own_quad(j) * 4, results[j] * inverse_total(total));
        [[unroll]] for (uint j = OWN_QUADS; j < DOWN * OWN_QUADS; j++) results[j - OWN_QUADS] = results[j];
    }
}

void run() {
    if (!locate_tile()) return;
    [[unroll]] for (uint i = 0; i < DOWN * OWN_QUADS; i++) results[i] = vec4(0);
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        highest[i] = sink_score;
        totals[i] = HAS_SINKS && own_quad(0) == 0 ? 1 : 0;
    }
    fetch_slice(start_key, 0);
    [[dont_unroll]] for (uint first_key = start_key; first_key < end_key; first_key += TILE_KEYS) {
        score_keys(first_key);
        fetch_values(first_key);
        hide_keys(first_key);
        weigh_scores();
        add_values(first_key);
    }
    emit_results();
}

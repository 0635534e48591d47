#version 450
#pragma variant CONVERSIONS
// Flash attention on cooperative matrices. A subgroup takes DOWN fragments' height of queries, and
// holds their scores for one tile of keys at a time in registers.
//
// No invocation knows which rows its elements of a fragment belong to. So each row's reference
// score is a fragment too, repeated along the row. The reference need only be near the row's
// maximum, and is raised only when a score exceeds it by HEADROOM.
#ifdef CONVERSIONS
#extension GL_NV_cooperative_matrix2 : require
#endif
#include "lib/cooperative.glsl"
#include "attention/operands.glsl"

layout(constant_id = 10) const uint DOWN = 1;
// Whether the tiles in which no key is hidden get a loop of their own: faster, but twice the code.
layout(constant_id = 11) const bool TWO_LOOPS = false;
layout(constant_id = 12) const bool ALL_OPEN = false;  // that loop takes every tile

const float HEADROOM = 8;  // weights stay below 256, far inside float16

const uint OWN_QUERIES = DOWN * FRAGMENT_M;
const uint KEY_STEPS = (KEY_WIDTH + FRAGMENT_K - 1) / FRAGMENT_K, VALUE_STEPS = TILE_KEYS / FRAGMENT_K;
const uint SCORES = TILE_KEYS / FRAGMENT_N, RESULTS = (VALUE_WIDTH + FRAGMENT_N - 1) / FRAGMENT_N;

// Sizes in 16-byte chunks. The spare one in each row avoids bank conflicts.
const uint KEY_CHUNKS = KEY_STEPS * FRAGMENT_K / 8, VALUE_CHUNKS = RESULTS * FRAGMENT_N / 8;
const uint KEY_PITCH = KEY_CHUNKS + 1, VALUE_PITCH = VALUE_CHUNKS + 1;
// A subgroup's scratch area holds its weights in float16, or half as many sums.
const uint QUADS = TILE_KEYS / 8, PITCH = QUADS + 1, SCRATCH_SUMS = SCORES / 2;
const uint KEY_LOADS = (TILE_KEYS * KEY_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint VALUE_LOADS = (TILE_KEYS * VALUE_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint VALUES = TILE_KEYS * KEY_PITCH, SCRATCHES = VALUES + TILE_KEYS * VALUE_PITCH;
const uint LOOP_SIZE = SCRATCHES + TILE_QUERIES * PITCH;

// The queries at first. Then the keys, the values, and a scratch area for each subgroup.
shared uvec4 tiles[LOOP_SIZE > TILE_QUERIES * KEY_PITCH ? LOOP_SIZE : TILE_QUERIES * KEY_PITCH];

const uint BIAS_TURNS = (OWN_QUERIES * QUADS + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;
// With few turns, a tile's part of the mask is looked at first: most of a padding mask adds nothing.
// If all queries share a row of the mask, one quad for each invocation is enough, a tile ahead.
const uint KEY_QUADS = TILE_KEYS / 4;
const bool PEEKS_AT_MASK = MASKS_BY_KEY && !CAUSAL && KEY_QUADS <= SUBGROUP_SIZE;
const bool FETCHES_MASK_EARLY = MASKED && BIAS_TURNS <= 2 && !PEEKS_AT_MASK;

uint scratch, first_own_query;
vec4 biases[2 * BIAS_TURNS], peeked;
uvec4 keys_fetched[KEY_LOADS], values_fetched[VALUE_LOADS];
// Fragment i down and j across is at j * DOWN + i.
Left queries[KEY_STEPS * DOWN];
Sums scores[SCORES * DOWN], results[RESULTS * DOWN], reference[DOWN], total[DOWN];

// Where a fragment whose rows are `chunks` long lies in the scratch area.
uint scratch_at(uint index, uint chunks) { return scratch + index % DOWN * FRAGMENT_M * PITCH + index / DOWN * chunks; }

#include "attention/fragments.glsl"

void load_queries() {
    [[unroll]] for (uint first = 0; first < TILE_QUERIES * KEY_CHUNKS; first += GROUP_SIZE) {
        uint row = (first + invocation_index()) / KEY_CHUNKS, chunk = (first + invocation_index()) % KEY_CHUNKS;
        uint address = query_start + min(first_query + row, p.queries - 1) * p.query_strides[2];
        uvec4 halves = chunk < KEY_WIDTH / 8 ? query_quads[address / 8 + chunk] : uvec4(0);
        if (has_turn(first / GROUP_SIZE, TILE_QUERIES * KEY_CHUNKS)) tiles[row * KEY_PITCH + chunk] = halves;
    }
    barrier();
    [[unroll]] for (uint at = 0; at < KEY_STEPS * DOWN; at++) {
        uint row = gl_SubgroupID * OWN_QUERIES + at % DOWN * FRAGMENT_M;
        coopMatLoad(queries[at], tiles, row * KEY_PITCH + at / DOWN * FRAGMENT_K / 8, KEY_PITCH, ROW_MAJOR);
    }
}

void fetch_tile(uint first_key) {
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index(), key = first_key + index / KEY_CHUNKS, chunk = index % KEY_CHUNKS;
        bool inside = key < end_key && chunk < KEY_WIDTH / 8;
        keys_fetched[i] = inside ? key_quads[key * (p.key_strides[2] / 8) + (key_start / 8 + chunk)] : uvec4(0);
    }
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index(), key = first_key + index / VALUE_CHUNKS, chunk = index % VALUE_CHUNKS;
        bool inside = key < end_key && chunk < VALUE_WIDTH / 8;
        values_fetched[i] = inside ? value_quads[key * (p.value_strides[2] / 8) + (value_start / 8 + chunk)] : uvec4(0);
    }
    uint key = first_key + gl_SubgroupInvocationID % KEY_QUADS * 4;
    if (PEEKS_AT_MASK) peeked = fetch4(first_row, min(key, (p.keys - 1) & ~3u), p.keys, 0);
}

void share_tile() {
    barrier();
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index();
        if (has_turn(i, TILE_KEYS * KEY_CHUNKS)) tiles[index / KEY_CHUNKS * KEY_PITCH + index % KEY_CHUNKS] = keys_fetched[i];
    }
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index();
        if (has_turn(i, TILE_KEYS * VALUE_CHUNKS)) tiles[VALUES + index / VALUE_CHUNKS * VALUE_PITCH + index % VALUE_CHUNKS] = values_fetched[i];
    }
    barrier();
}

void multiply_keys() {
    [[unroll]] for (uint at = 0; at < SCORES * DOWN; at++) scores[at] = Sums(0);
    [[unroll]] for (uint step = 0; step < KEY_STEPS; step++) {
        [[unroll]] for (uint j = 0; j < SCORES; j++) {
            Right keys;
            coopMatLoad(keys, tiles, j * FRAGMENT_N * KEY_PITCH + step * FRAGMENT_K / 8, KEY_PITCH, COLUMN_MAJOR);
            [[unroll]] for (uint i = 0; i < DOWN; i++) {
                scores[j * DOWN + i] = coopMatMulAdd(queries[step * DOWN + i], keys, scores[j * DOWN + i]);
            }
        }
    }
    [[unroll]] for (uint at = 0; at < SCORES * DOWN; at++) scores[at] = scores_of(scores[at]);
}

// What an invocation adds in its turn, to one of the two halves of the scores.
vec4 bias_of(uint half_index, uint turn, uint first_key) {
    uint index = turn * SUBGROUP_SIZE + gl_SubgroupInvocationID;
    return score_bias(first_own_query + index / QUADS, first_key + half_index * SCRATCH_SUMS * FRAGMENT_N + index % QUADS * 4);
}

// Returns whether the subgroup has any that is not zero.
bool fetch_biases(uint first_key) {
    uvec4 bits = uvec4(0);
    [[unroll]] for (uint i = 0; i < 2 * BIAS_TURNS; i++) {
        biases[i] = bias_of(i / BIAS_TURNS, i % BIAS_TURNS, first_key);
        bits |= floatBitsToUint(biases[i]);
    }
    return subgroupAny(bits != uvec4(0));
}

void add_bias(uint half_index, uint first_key) {
    uint first_score = half_index * SCRATCH_SUMS;
    subgroupBarrier();
    [[unroll]] for (uint turn = 0; turn < BIAS_TURNS; turn++) {
        uint row = (turn * SUBGROUP_SIZE + gl_SubgroupInvocationID) / QUADS, quad = (turn * SUBGROUP_SIZE + gl_SubgroupInvocationID) % QUADS;
        vec4 bias = FETCHES_MASK_EARLY ? biases[half_index * BIAS_TURNS + turn] : bias_of(half_index, turn, first_key);
        if (OWN_QUERIES * QUADS >= SUBGROUP_SIZE || row < OWN_QUERIES) tiles[scratch + row * PITCH + quad] = floatBitsToUint(bias);
    }
    subgroupBarrier();
    [[unroll]] for (uint at = 0; at < SCRATCH_SUMS * DOWN; at++) {
        Sums bias;
        coopMatLoad(bias, tiles, scratch_at(at, FRAGMENT_N / 4), PITCH, ROW_MAJOR);
        scores[first_score * DOWN + at] = biased_scores(scores[first_score * DOWN + at], bias);
    }
}

void raise_reference() {
    [[unroll]] for (uint i = 0; i < DOWN; i++) rows[i] = scores[i];
    [[unroll]] for (uint at = DOWN; at < SCORES * DOWN; at++) rows[at % DOWN] = maximum(rows[at % DOWN], scores[at]);
    bool is_low = false;
    [[unroll]] for (uint i = 0; i < DOWN; i++) is_low = any(bvec2(is_low, any_above(rows[i] - reference[i], HEADROOM)));
    // There are always keys, so this runs once at most. Around an `if`, NVIDIA's compiler would copy
    // every result from register to register.
    [[dont_unroll]] for (bool due = subgroupAny(is_low); due; due = subgroupAny(p.keys == 0)) {
        [[unroll]] for (uint i = 0; i < DOWN; i++) rows[i] = maximum(rows[i], reference[i]);
        reduce_rows(MAXIMUM);
        [[unroll]] for (uint i = 0; i < DOWN; i++) {
            Sums shrink = power_of_two(reference[i] - rows[i]);
            total[i] = total[i] * shrink;
            [[unroll]] for (uint j = 0; j < RESULTS; j++) results[j * DOWN + i] = results[j * DOWN + i] * shrink;
            reference[i] = rows[i];
        }
    }
}

Sums weigh(uint at) {
    Sums weights = power_of_two(scores[at] - reference[at % DOWN]);
    total[at % DOWN] += weights;
    return weights;
}

#ifdef CONVERSIONS

void prepare_weights() {}
Left left_weights(uint at) { return Left(weigh(at)); }

#else  // sums become left operands only by way of shared memory

void prepare_weights() {
    subgroupBarrier();
    [[unroll]] for (uint at = 0; at < SCORES * DOWN; at++) {
        coopMatStore(HalfSums(weigh(at)), tiles, scratch_at(at, FRAGMENT_N / 8), PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
}

Left left_weights(uint at) {
    Left weights;
    coopMatLoad(weights, tiles, scratch_at(at, FRAGMENT_K / 8), PITCH, ROW_MAJOR);
    return weights;
}

#endif

void multiply_values() {
    prepare_weights();
    [[unroll]] for (uint step = 0; step < VALUE_STEPS; step++) {
        Left weights[DOWN];
        [[unroll]] for (uint i = 0; i < DOWN; i++) weights[i] = left_weights(step * DOWN + i);
        [[unroll]] for (uint j = 0; j < RESULTS; j++) {
            Right values;
            coopMatLoad(values, tiles, VALUES + step * FRAGMENT_K * VALUE_PITCH + j * FRAGMENT_N / 8, VALUE_PITCH, ROW_MAJOR);
            [[unroll]] for (uint i = 0; i < DOWN; i++) {
                results[j * DOWN + i] = coopMatMulAdd(weights[i], values, results[j * DOWN + i]);
            }
        }
    }
}

void attend(uint first_key, bool is_biased) {
    if (FETCHES_MASK_EARLY) is_biased = fetch_biases(first_key);
    if (PEEKS_AT_MASK) is_biased = subgroupAny(floatBitsToUint(peeked) != uvec4(0)) || first_key + TILE_KEYS > p.keys;
    share_tile();
    fetch_tile(first_key + TILE_KEYS);
    multiply_keys();
    if (is_biased) {  // no loop: drivers unroll none that has a barrier in it
        add_bias(0, first_key);
        add_bias(1, first_key);
    }
    raise_reference();
    multiply_values();
}

void divide_by_totals() {
    [[unroll]] for (uint i = 0; i < DOWN; i++) rows[i] = total[i];
    reduce_rows(SUM);
    [[unroll]] for (uint i = 0; i < DOWN; i++) rows[i] = inverse_totals(rows[i]);
    [[unroll]] for (uint at = 0; at < RESULTS * DOWN; at++) results[at] = results[at] * rows[at % DOWN];
}

void emit_pass(uint pass) {
    subgroupBarrier();
    [[unroll]] for (uint at = 0; at < RESULTS * DOWN; at++) {
        if (at / (SCRATCH_SUMS * DOWN) != pass) continue;
        coopMatStore(results[at], tiles, scratch_at(at % (SCRATCH_SUMS * DOWN), FRAGMENT_N / 4), PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
    for (uint index = gl_SubgroupInvocationID; index < OWN_QUERIES * QUADS; index += SUBGROUP_SIZE) {
        uint row = index / QUADS, quad = index % QUADS;
        vec4 values = uintBitsToFloat(tiles[scratch + row * PITCH + quad]);
        emit_quad(first_own_query + row, (pass * QUADS + quad) * 4, values);
    }
}

// Whether `count` queries, from `query` on, all see the whole tile.
bool is_open(uint first_key, uint query, uint count) {
    return !ADDS_TO_EVERY_SCORE && first_key >= start_key_of(query + count - 1) && first_key + TILE_KEYS <= end_key_of(query);
}

void run() {
    if (!locate_tile()) return;
    scratch = SCRATCHES + gl_SubgroupID * OWN_QUERIES * PITCH;
    first_own_query = first_query + gl_SubgroupID * OWN_QUERIES;
    fetch_tile(start_key);
    load_queries();
    [[unroll]] for (uint at = 0; at < RESULTS * DOWN; at++) results[at] = Sums(0);
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        reference[i] = Sums(sink_score);
        total[i] = Sums(HAS_SINKS ? 1.0 / FRAGMENT_N : 0);  // its columns are added up at the end
    }

    uint key = start_key;
    [[dont_unroll]] for (; TWO_LOOPS && is_open(key, first_query, TILE_QUERIES); key += TILE_KEYS) attend(key, false);
    [[dont_unroll]] for (; !ALL_OPEN && key < end_key; key += TILE_KEYS) {
        bool may_hide_keys = TWO_LOOPS || !is_open(key, first_own_query, OWN_QUERIES);
        attend(key, may_hide_keys);
    }
    divide_by_totals();
    for (uint pass = 0; pass * SCRATCH_SUMS < RESULTS; pass++) emit_pass(pass);
}

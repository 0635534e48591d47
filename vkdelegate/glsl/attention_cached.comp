#version 450
#pragma variant SUBGROUPS
#pragma variant BIASED
#pragma variant SUBGROUPS BIASED
// Attention of one query to the filled part of a cache, or to one of SPLITS shares of that.
// A team sums one quad of the value columns, and its members take turns through the keys.
//
// The source is [batch, query, head] by parts of WIDTH: the facts; the query; and with APPENDS its
// key and value, which this kernel stores. The facts are how many keys the call's first query has,
// or 0 if the call fails; the slot; and the score of the head's sink.
// The sink is [batch, query, head, split] by WIDTH. Shares are not divided by their total weight:
// one more quad holds their highest score and that total.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows, queries, capacity, window;
    float scale;
    uint cache_offset;
#ifdef BIASED
    uint bias_offset, distances;
    uint chain[24];
#else
    uint chain[26];
#endif
} p;

OUTPUT(0, cache)  // [slot, key head, key or value, capacity, WIDTH]
#ifdef BIASED
INPUT(1, bias)  // [head, distance]
#endif

#include "chain/chain.glsl"
#include "attention/cap.glsl"

layout(constant_id = 0) const uint WIDTH = 64;
layout(constant_id = 1) const uint SPLITS = 1;
layout(constant_id = 2) const bool APPENDS = false;  // implies one query
layout(constant_id = 3) const uint HEADS = 1;
layout(constant_id = 4) const uint HEADS_PER_KEY_HEAD = 1;
layout(constant_id = 6) const bool CAUSAL = true;  // each query has one key more than the last
layout(constant_id = 7) const bool HAS_SLOTS = false;
layout(constant_id = 8) const bool HAS_SINKS = false;

#define Partial vec4
bool seeking_maximum;
Partial combine(Partial a, Partial b) { return seeking_maximum ? max(a, b) : a + b; }

#include "lib/team.glsl"

const uint FACTS = 0, QUERY = 1, KEY = 2, VALUE = 3;
const uint QUADS = WIDTH / 4, PARTS = APPENDS ? 4 : 2;
// In each step an invocation loads HELD quads of one key, and one quad of HELD values.
layout(constant_id = 5) const uint HELD = 8;
const uint STEP_KEYS = TEAM_SIZE * HELD, KEY_SHARERS = TEAMS / HELD;
const float LOWEST = -1e37;

shared vec4 given[(VALUE + 1) * QUADS];
shared float partial_scores[GROUP_SIZE];

uint head, position, key_start, value_start, quad;
float highest = LOWEST, total = 0;  // scores are in units of log 2
vec4 sums = vec4(0);

float bias_of(uint key) {
#ifdef BIASED
    return in_log2(bias_load(p.bias_offset + head * p.distances + min(position - key, p.distances - 1)));
#else
    return -0.0;  // adding it changes nothing, so a driver drops the addition
#endif
}

void attend_step(uint first, uint end) {
    uint own_key = min(first + invocation_index() / KEY_SHARERS, end - 1);
    vec4 values[HELD];
    float score = 0;
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        values[i] = cache_load4(value_start + min(first + i * TEAM_SIZE + team_member(), end - 1) * WIDTH + quad * 4);
        uint wanted = i * KEY_SHARERS + invocation_index() % KEY_SHARERS, at = min(wanted, QUADS - 1);
        float product = dot(given[QUERY * QUADS + at], cache_load4(key_start + own_key * WIDTH + at * 4));
        score += wanted < QUADS ? product : 0;
    }
    barrier();
    partial_scores[invocation_index()] = CAP_BITS == 0 ? score_of(score) : score;
    barrier();

    float scores[HELD], raised = highest;
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        scores[i] = 0;
        [[unroll]] for (uint j = 0; j < KEY_SHARERS; j++) scores[i] += partial_scores[(i * TEAM_SIZE + team_member()) * KEY_SHARERS + j];
        scores[i] = (CAP_BITS == 0 ? scores[i] : score_of(scores[i])) + bias_of(min(first + i * TEAM_SIZE + team_member(), end - 1));
        raised = max(raised, scores[i]);
    }
    float shrink = exp2(highest - raised);
    highest = raised;
    total *= shrink;
    sums *= shrink;
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        float weight = first + i * TEAM_SIZE + team_member() < end ? exp2(scores[i] - highest) : 0;
        total += weight;
        sums += weight * values[i];
    }
}

// Other workgroups cannot see what this one stores, so each takes the new token from the source.
void attend_new_token() {
    highest = 0;
    for (uint at = 0; at < QUADS; at++) highest += dot(given[QUERY * QUADS + at], given[KEY * QUADS + at]);
    highest = score_of(highest) + bias_of(position);
    total = 1;
    sums = given[VALUE * QUADS + quad];
}

void attend_sink() {
    float sink = in_log2(given[FACTS].z), raised = max(highest, sink), shrink = exp2(highest - raised);
    highest = raised;
    total = total * shrink + exp2(sink - raised);
    sums *= shrink;
}

void run() {
    uint row = group_index() / SPLITS, split = group_index() % SPLITS;
    if (row >= p.rows) return;
    for (uint at = invocation_index(); at < PARTS * QUADS; at += GROUP_SIZE) given[at] = fetch4(row, at * 4, PARTS * WIDTH, 0);
    barrier();

    uint queries = APPENDS ? 1 : p.queries;
    uint query = row / HEADS % queries, slot = HAS_SLOTS ? uint(given[FACTS].y) : row / HEADS / queries;
    head = row % HEADS;
    key_start = p.cache_offset + (slot * HEADS + head) / HEADS_PER_KEY_HEAD * 2 * p.capacity * WIDTH;
    value_start = key_start + p.capacity * WIDTH;
    quad = min(invocation_index() % TEAMS, QUADS - 1);
    bool has_room = given[FACTS].x > 0, leads = team_member() == 0 && invocation_index() < QUADS;
    position = has_room ? uint(given[FACTS].x) - 1 + (CAUSAL ? query : 0) : 0;

    if (APPENDS && split == 0 && leads) {
        if (has_room && head % HEADS_PER_KEY_HEAD == 0) {
            vec4 key = given[KEY * QUADS + quad], value = given[VALUE * QUADS + quad];
            cache_store4(key_start + position * WIDTH + quad * 4, key.x, key.y, key.z, key.w);
            cache_store4(value_start + position * WIDTH + quad * 4, value.x, value.y, value.z, value.w);
        }
        attend_new_token();
    }
    if (HAS_SINKS && split == 0 && leads) attend_sink();
    uint oldest = position + 1 - min(position + 1, p.window), newest_end = APPENDS ? position : position + 1;
    uint share = ceil_div(newest_end - oldest, SPLITS), end = min(oldest + (split + 1) * share, newest_end);
    for (uint first = oldest + split * share; first < end; first += STEP_KEYS) attend_step(first, end);

    seeking_maximum = true;
    float reference = team_reduce(vec4(highest)).x, shrink = exp2(highest - reference);
    seeking_maximum = false;
    total = team_reduce(vec4(total * shrink)).x;
    sums = team_reduce(sums * shrink);
    if (!leads) return;
    emit4(group_index(), quad * 4, WIDTH, SPLITS == 1 ? sums / total : sums);
    if (SPLITS > 1 && quad == 0) emit4(group_index(), WIDTH, WIDTH + 4, vec4(reference / LOG2_E, total, 0, 0));
}

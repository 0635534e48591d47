#version 450
#pragma variant BIASED
#pragma variant PROJECTED
// Attention of one query to the filled part of a cache, or to one of SPLITS shares of that.
// Teams take turns through the keys, and each member has one quad of the columns.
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
#elif defined(PROJECTED)
    uint weights_offset, offsets_offset;
    float epsilon;
    uint chain[23];
#else
    uint chain[26];
#endif
} p;

OUTPUT(0, cache)  // [slot, key head, key or value, capacity, WIDTH]
#ifdef BIASED
INPUT(1, bias)  // [head, distance]
#elif defined(PROJECTED)
INPUT(1, weights)  // [head, WIDTH, DEPTH]
INPUT(2, offsets)  // [head, WIDTH]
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
// How many neighbouring keys a team takes in each step: a multiple of 4, and at most TEAM_SIZE.
layout(constant_id = 5) const uint HELD = 8;
layout(constant_id = 9) const uint TEAM_SIZE = 16;

const uint FACTS = 0, QUERY = 1, KEY = 2, VALUE = 3;
const uint QUADS = WIDTH / 4, PARTS = APPENDS ? 4 : 2;
const uint TEAMS = GROUP_SIZE / TEAM_SIZE, STEP_KEYS = TEAMS * HELD;
const uint PITCH = TEAM_SIZE + 1;  // odd, to avoid bank conflicts
const float LOWEST = -1e37;

shared vec4 given[(VALUE + 1) * QUADS], partials[STEP_KEYS / 4 * PITCH];
shared float scores[STEP_KEYS], peaks[TEAMS], totals[TEAMS];

uint head, position, key_start, value_start, team, member, quad;
float highest = LOWEST, total = 0;  // scores are in units of log 2
vec4 sums = vec4(0);

#ifdef PROJECTED
#include "attention/projected.glsl"
#else
void fill_given(uint row) {
    for (uint at = invocation_index(); at < PARTS * QUADS; at += GROUP_SIZE) given[at] = fetch4(row, at * 4, PARTS * WIDTH, 0);
}
#endif

float bias_of(uint key) {
#ifdef BIASED
    return in_log2(bias_load(p.bias_offset + head * p.distances + min(position - key, p.distances - 1)));
#else
    return -0.0;  // adding it changes nothing, so a driver drops the addition
#endif
}

void raise_to(float raised) {
    float shrink = exp2(highest - raised);
    highest = raised;
    total *= shrink;
    sums *= shrink;
}

vec4 values[HELD];

// Keeps the values, and shares this member's part of each key's score.
void load_keys(uint first, uint end) {
    vec4 query = given[QUERY * QUADS + quad], products[HELD / 4];
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        uint place = min(first + i, end - 1) * WIDTH + quad * 4;
        values[i] = cache_load4(value_start + place);
        products[i / 4][i % 4] = dot(query, cache_load4(key_start + place));
    }
    [[unroll]] for (uint i = 0; i < HELD / 4; i++) partials[(team * HELD / 4 + i) * PITCH + member] = products[i];
}

float summed_score(uint own, uint key) {
    vec4 parts = vec4(0);
    [[unroll]] for (uint at = 0; at < QUADS; at++) parts[at % 4] += partials[own / 4 * PITCH + at][own % 4];
    return score_of(dot(parts, vec4(1))) + bias_of(key);
}

void add_values() {
    float raised = highest;
    [[unroll]] for (uint i = 0; i < HELD; i++) raised = max(raised, scores[team * HELD + i]);
    raise_to(raised);
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        float weight = exp2(scores[team * HELD + i] - highest);
        total += weight;
        sums += weight * values[i];
    }
}

// Teams without a key stand aside, which leaves the core to the others.
void attend_step(uint first, uint end) {
    uint own = invocation_index(), team_first = first + team * HELD;
    if (team_first < end) load_keys(team_first, end);
    barrier();
    if (own < STEP_KEYS) scores[own] = first + own < end ? summed_score(own, first + own) : 2 * LOWEST;
    barrier();
    if (team_first < end) add_values();
}

void attend_once(float score, vec4 value) {
    raise_to(max(highest, score));
    float weight = exp2(score - highest);
    total += weight;
    sums += weight * value;
}

// Other workgroups cannot see what this one stores, so each takes the new token from the source.
void append(bool stores) {
    vec4 key = given[KEY * QUADS + quad], value = given[VALUE * QUADS + quad], parts = vec4(0);
    for (uint at = 0; at < QUADS; at++) parts += given[QUERY * QUADS + at] * given[KEY * QUADS + at];
    attend_once(score_of(dot(parts, vec4(1))) + bias_of(position), value);
    if (!stores || member >= QUADS) return;
    cache_store4(key_start + position * WIDTH + quad * 4, key.x, key.y, key.z, key.w);
    cache_store4(value_start + position * WIDTH + quad * 4, value.x, value.y, value.z, value.w);
}

// Leaves the workgroup's sums with its first team.
void gather_teams() {
    if (member == 0) peaks[team] = highest;
    barrier();
    float peak = highest;
    for (uint other = 0; other < TEAMS; other++) peak = max(peak, peaks[other]);
    raise_to(peak);
    partials[invocation_index()] = sums;
    if (member == 0) totals[team] = total;
    barrier();
    if (team != 0) return;
    for (uint other = 1; other < TEAMS; other++) {
        sums += partials[other * TEAM_SIZE + member];
        total += totals[other];
    }
}

void run() {
    uint row = group_index() / SPLITS, split = group_index() % SPLITS;
    if (row >= p.rows) return;
    head = row % HEADS;
    fill_given(row);
    barrier();

    uint queries = APPENDS ? 1 : p.queries;
    uint later = row / HEADS % queries, slot = HAS_SLOTS ? uint(given[FACTS].y) : row / HEADS / queries;
    key_start = p.cache_offset + (slot * HEADS + head) / HEADS_PER_KEY_HEAD * 2 * p.capacity * WIDTH;
    value_start = key_start + p.capacity * WIDTH;
    team = invocation_index() / TEAM_SIZE;
    member = invocation_index() % TEAM_SIZE;
    quad = min(member, QUADS - 1);
    bool has_room = given[FACTS].x > 0;
    position = has_room ? uint(given[FACTS].x) - 1 + (CAUSAL ? later : 0) : 0;

    bool has_extras = split == 0 && team == TEAMS - 1;
    if (APPENDS && has_extras) append(has_room && head % HEADS_PER_KEY_HEAD == 0);
    if (HAS_SINKS && has_extras) attend_once(in_log2(given[FACTS].z), vec4(0));

    uint oldest = position + 1 - min(position + 1, p.window), newest_end = APPENDS ? position : position + 1;
    uint share = ceil_div(newest_end - oldest, SPLITS), end = min(oldest + (split + 1) * share, newest_end);
    for (uint first = oldest + split * share; first < end; first += STEP_KEYS) attend_step(first, end);

    gather_teams();
    if (invocation_index() >= QUADS) return;
    emit4(group_index(), quad * 4, WIDTH, SPLITS == 1 ? sums / total : sums);
    if (SPLITS > 1 && quad == 0) emit4(group_index(), WIDTH, WIDTH + 4, vec4(highest / LOG2_E, total, 0, 0));
}

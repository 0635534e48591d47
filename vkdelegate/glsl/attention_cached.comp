#version 450
#pragma variant SUBGROUPS
#pragma variant BIASED
#pragma variant SUBGROUPS BIASED
// Attention of one query to the filled part of a cache, or to one of SPLITS shares of that.
// Teams take turns through the keys, HELD at a time, and each member has one quad of the columns.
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
// The keys and values of which an invocation holds a quad.
layout(constant_id = 5) const uint HELD = 8;

#define Partial vec4
Partial combine(Partial a, Partial b) { return a + b; }

#include "lib/team.glsl"

const uint FACTS = 0, QUERY = 1, KEY = 2, VALUE = 3;
const uint QUADS = WIDTH / 4, PARTS = APPENDS ? 4 : 2, SCORE_QUADS = (HELD + 3) / 4;
const bool HOLDS_VALUES = SUBGROUP_SIZE > 1;  // across barriers, they would spill on small GPUs
const float LOWEST = -1e37;

shared vec4 given[(VALUE + 1) * QUADS];
shared float peaks[TEAMS], totals[TEAMS];

uint head, position, key_start, value_start, team, quad;
float highest = LOWEST, total = 0;  // scores are in units of log 2
vec4 query, sums = vec4(0);

float bias_of(uint key) {
#ifdef BIASED
    return in_log2(bias_load(p.bias_offset + head * p.distances + min(position - key, p.distances - 1)));
#else
    return -0.0;  // adding it changes nothing, so a driver drops the addition
#endif
}

vec4 quad_of(uint start, uint key) { return cache_load4(start + key * WIDTH + quad * 4); }

// This member's part of the query's product with a key.
float part_of_product(vec4 key) { return TEAM_SIZE == QUADS || team_member() < QUADS ? dot(query, key) : 0; }

#ifdef SUBGROUPS
vec4 whole_products(vec4 parts) { return team_reduce(parts); }
#else
shared float wholes[4 * TEAMS];

// Four members add up one each, which reads a quarter of what `team_reduce` would.
vec4 whole_products(vec4 parts) {
    partials[invocation_index()] = parts;
    barrier();
    if (team_member() < 4) {
        float whole = 0;
        for (uint member = 0; member < TEAM_SIZE; member++) whole += partials[team * TEAM_SIZE + member][team_member()];
        wholes[4 * team + team_member()] = whole;
    }
    barrier();
    return vec4(wholes[4 * team], wholes[4 * team + 1], wholes[4 * team + 2], wholes[4 * team + 3]);
}
#endif

void raise_to(float raised) {
    float shrink = exp2(highest - raised);
    highest = raised;
    total *= shrink;
    sums *= shrink;
}

void attend_step(uint first, uint end) {
    vec4 values[HELD], scores[SCORE_QUADS];
    scores[0] = vec4(0);
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        scores[i / 4][i % 4] = part_of_product(quad_of(key_start, min(first + i, end - 1)));
        if (HOLDS_VALUES) values[i] = quad_of(value_start, min(first + i, end - 1));
    }
    [[unroll]] for (uint i = 0; i < SCORE_QUADS; i++) scores[i] = whole_products(scores[i]);
    float raised = highest;
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        scores[i / 4][i % 4] = score_of(scores[i / 4][i % 4]) + bias_of(min(first + i, end - 1));
        raised = max(raised, scores[i / 4][i % 4]);
    }
    raise_to(raised);
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        float weight = first + i < end ? exp2(scores[i / 4][i % 4] - highest) : 0;
        total += weight;
        sums += weight * (HOLDS_VALUES ? values[i] : quad_of(value_start, min(first + i, end - 1)));
    }
}

void attend_once(float score, vec4 value) {
    raise_to(max(highest, score));
    float weight = exp2(score - highest);
    total += weight;
    sums += weight * value;
}

// Other workgroups cannot see what this one stores, so each takes the new token from the source.
void append(bool attends, bool stores) {
    vec4 key = given[KEY * QUADS + quad], value = given[VALUE * QUADS + quad];
    float product = whole_products(vec4(part_of_product(key))).x;
    if (!attends) return;
    attend_once(score_of(product) + bias_of(position), value);
    if (!stores || team_member() >= QUADS) return;
    cache_store4(key_start + position * WIDTH + quad * 4, key.x, key.y, key.z, key.w);
    cache_store4(value_start + position * WIDTH + quad * 4, value.x, value.y, value.z, value.w);
}

// Leaves the workgroup's sums with its first team.
void gather_teams() {
    if (team_member() == 0) peaks[team] = highest;
    barrier();
    float peak = highest;
    for (uint other = 0; other < TEAMS; other++) peak = max(peak, peaks[other]);
    raise_to(peak);
    partials[invocation_index()] = sums;
    if (team_member() == 0) totals[team] = total;
    barrier();
    if (team != 0) return;
    for (uint other = 1; other < TEAMS; other++) {
        sums += partials[other * TEAM_SIZE + team_member()];
        total += totals[other];
    }
}

void run() {
    uint row = group_index() / SPLITS, split = group_index() % SPLITS;
    if (row >= p.rows) return;
    for (uint at = invocation_index(); at < PARTS * QUADS; at += GROUP_SIZE) given[at] = fetch4(row, at * 4, PARTS * WIDTH, 0);
    barrier();

    uint queries = APPENDS ? 1 : p.queries;
    uint later = row / HEADS % queries, slot = HAS_SLOTS ? uint(given[FACTS].y) : row / HEADS / queries;
    head = row % HEADS;
    key_start = p.cache_offset + (slot * HEADS + head) / HEADS_PER_KEY_HEAD * 2 * p.capacity * WIDTH;
    value_start = key_start + p.capacity * WIDTH;
    team = invocation_index() / TEAM_SIZE;
    quad = min(team_member(), QUADS - 1);
    query = given[QUERY * QUADS + quad];
    bool has_room = given[FACTS].x > 0;
    position = has_room ? uint(given[FACTS].x) - 1 + (CAUSAL ? later : 0) : 0;

    bool has_extras = split == 0 && team == TEAMS - 1;  // the team with the fewest keys
    if (APPENDS) append(has_extras, has_room && head % HEADS_PER_KEY_HEAD == 0);
    if (HAS_SINKS && has_extras) attend_once(in_log2(given[FACTS].z), vec4(0));

    uint oldest = position + 1 - min(position + 1, p.window), newest_end = APPENDS ? position : position + 1;
    uint share = ceil_div(newest_end - oldest, SPLITS), end = min(oldest + (split + 1) * share, newest_end);
    // Teams that need no barrier stop with their subgroup.
    uint leader = TEAM_SIZE <= SUBGROUP_SIZE ? (invocation_index() & ~(SUBGROUP_SIZE - 1)) / TEAM_SIZE : 0;
    for (uint first = oldest + split * share; first + leader * HELD < end; first += TEAMS * HELD) attend_step(first + team * HELD, end);

    gather_teams();
    if (invocation_index() >= QUADS) return;
    emit4(group_index(), quad * 4, WIDTH, SPLITS == 1 ? sums / total : sums);
    if (SPLITS > 1 && quad == 0) emit4(group_index(), WIDTH, WIDTH + 4, vec4(highest / LOG2_E, total, 0, 0));
}

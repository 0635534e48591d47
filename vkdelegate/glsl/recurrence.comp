#version 450
#pragma variant SUBGROUPS
// The linear recurrence of Mamba and of the delta rule. The rows of its state do not depend on each
// other, so a team keeps one in registers and takes it through all the tokens.
//
// The source is [batch, head, row] by WIDTH, and holds the rates. The sink is [batch, token, head, row].
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint batches, count, batch_stride;
    uint tokens_offset, state_offset;
    uint chain[27];
} p;

// A record for each token: its queries, then the parts that start at the constants below.
INPUT(0, tokens)
OUTPUT(1, state)  // [batch, head, row, WIDTH]

#include "chain/chain.glsl"

layout(constant_id = 0) const uint WIDTH = 16;
layout(constant_id = 1) const uint ROWS = 1;  // of a head
layout(constant_id = 2) const uint HEADS = 1;
layout(constant_id = 3) const uint HEADS_PER_KEY = 1;
layout(constant_id = 4) const uint HELD = 1;  // quads
layout(constant_id = 5) const bool CORRECTS = false;

// A record holds a factor for each head or for each column, or else each row's step.
const uint BY_HEAD = 0, BY_COLUMN = 1, BY_RATE = 2;
layout(constant_id = 6) const uint DECAY = BY_HEAD;

layout(constant_id = 7) const uint KEYS = 0;
layout(constant_id = 8) const uint DECAYS = 0;
layout(constant_id = 9) const uint VALUES = 0;
layout(constant_id = 10) const uint STRENGTHS = 0;
layout(constant_id = 11) const uint POSITION = 0;
layout(constant_id = 12) const uint RECORD = 4;

// The row times the query, the row times the key, and the key times the query.
#define Partial vec3
Partial combine(Partial a, Partial b) { return a + b; }

#include "lib/team.glsl"

const uint QUADS = (WIDTH + 3) / 4, BATCH_ROWS = HEADS * ROWS;

uint column_of(uint i) { return 4 * min(i * TEAM_SIZE + team_member(), QUADS - 1); }
bool is_held(uint i) { return HELD * TEAM_SIZE == QUADS || i * TEAM_SIZE + team_member() < QUADS; }

vec4 load_state(uint first, uint column) {
    if (WIDTH % 4 == 0) return state_load4(first + column);
    vec4 values;
    [[unroll]] for (uint i = 0; i < 4; i++) values[i] = column + i < WIDTH ? state_load(first + column + i) : 0;
    return values;
}

void store_state(uint first, uint column, vec4 values) {
    if (WIDTH % 4 == 0) {
        state_store4(first + column, values.x, values.y, values.z, values.w);
        return;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (column + i < WIDTH) state_store(first + column + i, values[i]);
    }
}

void run() {
    uint row = min(team_index(), p.batches * BATCH_ROWS - 1);
    bool is_spare = row != team_index();
    uint batch = row / BATCH_ROWS, own = row % BATCH_ROWS, head = own / ROWS;
    uint record = p.tokens_offset + batch * p.batch_stride, first = p.state_offset + row * WIDTH;
    uint vector = head / HEADS_PER_KEY * 4 * QUADS;
    float position = tokens_load(record + POSITION);

    vec4 held[HELD], rates[HELD], keys[HELD];
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        held[i] = position > 0 && !is_spare && is_held(i) ? load_state(first, column_of(i)) : vec4(0);
        rates[i] = DECAY == BY_RATE ? fetch4(row, column_of(i), WIDTH, 0) : vec4(0);
    }
    [[dont_unroll]] for (uint token = 0; token < p.count; token++, record += RECORD) {
        float value = tokens_load(record + VALUES + own);
        float decay = DECAY == BY_COLUMN ? 0 : tokens_load(record + DECAYS + (DECAY == BY_HEAD ? head : own));
        float strength = CORRECTS ? tokens_load(record + STRENGTHS + head) : 1;
        Partial sums = Partial(0);
        [[unroll]] for (uint i = 0; i < HELD; i++) {
            uint column = column_of(i);
            vec4 query = tokens_load4(record + vector + column);
            keys[i] = is_held(i) ? tokens_load4(record + KEYS + vector + column) : vec4(0);
            held[i] *= DECAY == BY_HEAD ? vec4(decay)
                     : DECAY == BY_RATE ? exp(decay * rates[i])
                     : tokens_load4(record + DECAYS + head * 4 * QUADS + column);
            sums += Partial(dot(held[i], query), CORRECTS ? dot(held[i], keys[i]) : 0, dot(keys[i], query));
        }
        sums = team_reduce(sums);
        if (CORRECTS) value = strength * (value - sums.y);
        [[unroll]] for (uint i = 0; i < HELD; i++) held[i] += value * keys[i];
        if (team_member() == 0 && !is_spare) {
            emit4((batch * p.count + token) * BATCH_ROWS + own, 0, 1, vec4(sums.x + value * sums.z));
        }
    }
    [[unroll]] for (uint i = 0; i < HELD; i++) {
        if (position >= 0 && !is_spare && is_held(i)) store_state(first, column_of(i), held[i]);
    }
}

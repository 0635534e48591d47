// What both attention kernels share. Strides are for the batch, the head and the position.
// The sink is [batch, head, query] by value column. The source is a mask to add, the same by key.
// Where the keys are a cache, it is [batch, head] by a quad of facts, as in attention_cached.comp,
// and then for each of DISTANCES the biases of a key that far back and of the next three.

layout(push_constant) uniform Parameters {
    uint batches, heads, heads_per_key_head, queries, keys;
    float scale;
    uint query_offset, query_strides[3];
    uint key_offset, key_strides[3];
    uint value_offset, value_strides[3];
    uint chain[14];
} p;

INPUT(0, query)
INPUT(1, key)
INPUT(2, value)

#include "chain/chain.glsl"
#include "attention/cap.glsl"

layout(constant_id = 0) const uint KEY_WIDTH = 64;  // as stored: padded to whole chunks
layout(constant_id = 1) const uint VALUE_WIDTH = 64;
layout(constant_id = 2) const uint RESULT_WIDTH = 64;
layout(constant_id = 3) const uint TILE_QUERIES = 64;
layout(constant_id = 4) const uint TILE_KEYS = 32;
layout(constant_id = 5) const bool CAUSAL = false;
layout(constant_id = 6) const bool MASKED = false;
// What a query that may see no key gives: zeros, or like a plain softmax NaN.
layout(constant_id = 7) const bool EMPTY_IS_ZERO = true;
layout(constant_id = 8) const bool CACHED = false;
// How many keys a query sees, up to its own. 0 is all of them.
layout(constant_id = 9) const uint WINDOW = 0;
layout(constant_id = 21) const bool HAS_SLOTS = false;
layout(constant_id = 22) const bool HAS_SINKS = false;
layout(constant_id = 23) const uint DISTANCES = 0;
layout(constant_id = 26) const bool MASKS_BY_KEY = false;  // alike for every query, as padding does

const bool ADDS_TO_EVERY_SCORE = MASKED || DISTANCES > 0;
const uint SOURCE_COLUMNS = 4 + 4 * DISTANCES;

// Scores are kept in units of log 2, and finite ones above LOWEST.
const float LOWEST = -1e37;
// The bias of a key that a query does not see.
#define HIDDEN (KEEPS_INFINITIES ? MINUS_INFINITY : -LARGEST)

uint matrix, first_query, start_key, end_key, past_keys, first_row, query_start, key_start, value_start;
float sink_score;

// The keys that a query sees, apart from what a mask hides.
uint start_key_of(uint query) { return WINDOW == 0 ? 0 : max(past_keys + query + 1, WINDOW) - WINDOW; }
uint end_key_of(uint query) { return CAUSAL ? min(past_keys + query + 1, p.keys) : CACHED ? past_keys + 1 : p.keys; }

// Returns false in a spare workgroup.
bool locate_tile() {
    uint tiles = ceil_div(p.queries, TILE_QUERIES);
    matrix = quotient(group_index(), tiles);
    uint batch = quotient(matrix, p.heads), head = matrix - batch * p.heads, key_head = quotient(head, p.heads_per_key_head);
    // The last queries go first, since under a causal mask they have the most work.
    first_query = ((matrix + 1) * tiles - 1 - group_index()) * TILE_QUERIES;
    vec4 facts = CACHED ? fetch4(min(matrix, p.batches * p.heads - 1), 0, SOURCE_COLUMNS, 0) : vec4(0);
    past_keys = CACHED ? min(max(uint(facts.x), 1) - 1, p.keys - (CAUSAL ? p.queries : 1)) : 0;
    sink_score = HAS_SINKS ? in_log2(facts.z) : LOWEST;
    uint slot = HAS_SLOTS ? uint(facts.y) : batch;
    start_key = start_key_of(first_query);
    end_key = end_key_of(min(first_query + TILE_QUERIES, p.queries) - 1);
    first_row = matrix * p.queries;
    query_start = p.query_offset + batch * p.query_strides[0] + head * p.query_strides[1];
    key_start = p.key_offset + slot * p.key_strides[0] + key_head * p.key_strides[1];
    value_start = p.value_offset + slot * p.value_strides[0] + key_head * p.value_strides[1];
    return batch < p.batches;
}

// What to add to the scores of a query and four keys.
vec4 score_bias(uint query, uint key) {
    vec4 bias = vec4(0);
    if (MASKED) {
        bias = fetch4(first_row + (MASKS_BY_KEY ? 0 : min(query, p.queries - 1)), min(key, (p.keys - 1) & ~3u), p.keys, 0);
        // Masks often hold the lowest float, which must stay finite and keep its order.
        [[unroll]] for (uint i = 0; i < 4; i++) {
            float scaled = bias[i] < 0.5 * LOWEST ? bias[i] * 0.006 + 0.75 * LOWEST : bias[i] * LOG2_E;
            bias[i] = !KEEPS_INFINITIES && is_minus_infinity(bias[i]) ? HIDDEN : scaled;
        }
    }
    if (DISTANCES > 0) {
        bias = fetch4(matrix, 4 + 4 * min(past_keys + query - key, DISTANCES - 1), SOURCE_COLUMNS, 0);
        [[unroll]] for (uint i = 0; i < 4; i++) bias[i] = in_log2(bias[i]);
    }
    uint start = start_key_of(query);  // keys before it wrap around to huge ones
    return mix(vec4(HIDDEN), bias, lessThan(key - start + uvec4(0, 1, 2, 3), uvec4(end_key_of(query) - start)));
}

// A key that comes later is hidden even if its score is NaN. As in PyTorch, a mask is only added.
float biased(float score, float bias) { return CAUSAL && floatBitsToUint(bias) == floatBitsToUint(HIDDEN) ? bias : score + bias; }

float inverse_total(float total) {
    return floatBitsToUint(total) != 0 ? 1 / total : EMPTY_IS_ZERO ? 0 : NOT_A_NUMBER;
}

void emit_quad(uint query, uint column, vec4 values) {
    if (query < p.queries && column < RESULT_WIDTH) emit4(first_row + query, column, RESULT_WIDTH, values);
}

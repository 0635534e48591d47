#version 450
// Flash attention on cooperative matrices: the scores of one tile of keys at a time, in registers.
//
// No invocation knows which rows its elements of a fragment belong to. So each row's reference
// score and total are fragments too, repeated along the row. The reference need only be near the
// row's maximum; it is raised, through shared memory, only when a score exceeds it by HEADROOM.
#include "lib/cooperative.glsl"
#include "attention/operands.glsl"

const float HEADROOM = 8;  // weights stay below 256, far inside float16

const uint ROWS = TILE_QUERIES / (GROUP_SIZE / SUBGROUP_SIZE), DOWN = ROWS / FRAGMENT_M;
const uint KEY_STEPS = (KEY_WIDTH + FRAGMENT_K - 1) / FRAGMENT_K;
const uint SCORES_ACROSS = TILE_KEYS / FRAGMENT_N;
const uint RESULTS_ACROSS = (VALUE_WIDTH + FRAGMENT_N - 1) / FRAGMENT_N;

// Sizes in 16-byte chunks. The spare one in each row avoids bank conflicts.
const uint KEY_CHUNKS = KEY_STEPS * FRAGMENT_K / 8, VALUE_CHUNKS = RESULTS_ACROSS * FRAGMENT_N / 8;
const uint KEY_PITCH = KEY_CHUNKS + 1, VALUE_PITCH = VALUE_CHUNKS + 1;
const uint WEIGHTS_PITCH = TILE_KEYS / 8 + 1, FLOATS_PITCH = TILE_KEYS / 4 + 1;
const uint KEY_LOADS = (TILE_KEYS * KEY_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint VALUE_LOADS = (TILE_KEYS * VALUE_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint WEIGHTS_SIZE = ROWS * WEIGHTS_PITCH, FLOATS_SIZE = FRAGMENT_M * FLOATS_PITCH;
const uint SCRATCH_SIZE = WEIGHTS_SIZE > FLOATS_SIZE ? WEIGHTS_SIZE : FLOATS_SIZE;
const uint VALUES = TILE_KEYS * KEY_PITCH, SCRATCHES = VALUES + TILE_KEYS * VALUE_PITCH;
const uint LOOP_SIZE = SCRATCHES + GROUP_SIZE / SUBGROUP_SIZE * SCRATCH_SIZE;

// The queries at first. Then the keys, the values, and a scratch area for each subgroup.
shared uvec4 tiles[LOOP_SIZE > TILE_QUERIES * KEY_PITCH ? LOOP_SIZE : TILE_QUERIES * KEY_PITCH];

uint scratch, first_own_query;
uvec4 keys_fetched[KEY_LOADS], values_fetched[VALUE_LOADS];
Left queries[DOWN * KEY_STEPS];
Sums scores[DOWN * SCORES_ACROSS], results[DOWN * RESULTS_ACROSS], references[DOWN], totals[DOWN];

void load_queries() {
    [[unroll]] for (uint first = 0; first < TILE_QUERIES * KEY_CHUNKS; first += GROUP_SIZE) {
        uint row = (first + invocation_index()) / KEY_CHUNKS, chunk = (first + invocation_index()) % KEY_CHUNKS;
        uint address = query_start + min(first_query + row, p.queries - 1) * p.query_strides[2];
        uvec4 halves = chunk < KEY_WIDTH / 8 ? query_quads[address / 8 + chunk] : uvec4(0);
        if (row < TILE_QUERIES) tiles[row * KEY_PITCH + chunk] = halves;
    }
    barrier();
    [[unroll]] for (uint i = 0; i < DOWN * KEY_STEPS; i++) {
        uint row = gl_SubgroupID * ROWS + i / KEY_STEPS * FRAGMENT_M;
        coopMatLoad(queries[i], tiles, row * KEY_PITCH + i % KEY_STEPS * FRAGMENT_K / 8, KEY_PITCH, ROW_MAJOR);
    }
}

void fetch_tile(uint first_key) {
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index(), key = first_key + index / KEY_CHUNKS, chunk = index % KEY_CHUNKS;
        bool inside = key < end_key && chunk < KEY_WIDTH / 8;
        keys_fetched[i] = inside ? key_quads[(key_start + key * p.key_strides[2]) / 8 + chunk] : uvec4(0);
    }
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index(), key = first_key + index / VALUE_CHUNKS, chunk = index % VALUE_CHUNKS;
        bool inside = key < end_key && chunk < VALUE_WIDTH / 8;
        values_fetched[i] = inside ? value_quads[(value_start + key * p.value_strides[2]) / 8 + chunk] : uvec4(0);
    }
}

void share_tile() {
    barrier();
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index();
        if (index < TILE_KEYS * KEY_CHUNKS) tiles[index / KEY_CHUNKS * KEY_PITCH + index % KEY_CHUNKS] = keys_fetched[i];
    }
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index();
        if (index < TILE_KEYS * VALUE_CHUNKS) tiles[VALUES + index / VALUE_CHUNKS * VALUE_PITCH + index % VALUE_CHUNKS] = values_fetched[i];
    }
    barrier();
}

void multiply_keys() {
    [[unroll]] for (uint i = 0; i < DOWN * SCORES_ACROSS; i++) scores[i] = Sums(0);
    [[unroll]] for (uint step = 0; step < KEY_STEPS; step++) {
        [[unroll]] for (uint j = 0; j < SCORES_ACROSS; j++) {
            Right keys;
            coopMatLoad(keys, tiles, j * FRAGMENT_N * KEY_PITCH + step * FRAGMENT_K / 8, KEY_PITCH, COLUMN_MAJOR);
            [[unroll]] for (uint i = 0; i < DOWN; i++) {
                scores[i * SCORES_ACROSS + j] = coopMatMulAdd(queries[i * KEY_STEPS + step], keys, scores[i * SCORES_ACROSS + j]);
            }
        }
    }
    [[unroll]] for (uint i = 0; i < DOWN * SCORES_ACROSS; i++) scores[i] = scores[i] * (p.scale * LOG2_E);
}

void add_bias(uint i, uint first_key) {
    const uint quads = TILE_KEYS / 4;
    subgroupBarrier();
    [[unroll]] for (uint first = 0; first < FRAGMENT_M * quads; first += SUBGROUP_SIZE) {
        uint row = (first + gl_SubgroupInvocationID) / quads, quad = (first + gl_SubgroupInvocationID) % quads;
        vec4 bias = score_bias(first_own_query + i * FRAGMENT_M + row, first_key + quad * 4);
        if (row < FRAGMENT_M) tiles[scratch + row * FLOATS_PITCH + quad] = floatBitsToUint(bias);
    }
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < SCORES_ACROSS; j++) {
        Sums bias;
        coopMatLoad(bias, tiles, scratch + j * FRAGMENT_N / 4, FLOATS_PITCH, ROW_MAJOR);
        scores[i * SCORES_ACROSS + j] += bias;
    }
}

Sums row_maxima(Sums fragment) {
    subgroupBarrier();
    coopMatStore(fragment, tiles, scratch, FLOATS_PITCH, ROW_MAJOR);
    subgroupBarrier();
    for (uint row = gl_SubgroupInvocationID; row < FRAGMENT_M; row += SUBGROUP_SIZE) {
        uint start = scratch + row * FLOATS_PITCH;
        vec4 most = vec4(LOWEST);
        [[unroll]] for (uint quad = 0; quad < FRAGMENT_N / 4; quad++) most = max(most, uintBitsToFloat(tiles[start + quad]));
        most = vec4(max(max(most.x, most.y), max(most.z, most.w)));
        [[unroll]] for (uint quad = 0; quad < FRAGMENT_N / 4; quad++) tiles[start + quad] = floatBitsToUint(most);
    }
    subgroupBarrier();
    coopMatLoad(fragment, tiles, scratch, FLOATS_PITCH, ROW_MAJOR);
    return fragment;
}

void raise_references(uint i) {
    Sums highest = references[i];
    bool exceeds = false;
    [[unroll]] for (uint e = 0; e < highest.length(); e++) {
        [[unroll]] for (uint j = 0; j < SCORES_ACROSS; j++) highest[e] = max(highest[e], scores[i * SCORES_ACROSS + j][e]);
        exceeds = exceeds || highest[e] - references[i][e] > HEADROOM;
    }
    if (!subgroupAny(exceeds)) return;
    highest = row_maxima(highest);
    [[unroll]] for (uint e = 0; e < highest.length(); e++) {
        float shrink = exp2(references[i][e] - highest[e]);
        totals[i][e] *= shrink;
        [[unroll]] for (uint j = 0; j < RESULTS_ACROSS; j++) results[i * RESULTS_ACROSS + j][e] *= shrink;
    }
    references[i] = highest;
}

// Sums become left operands only by way of shared memory.
void share_weights() {
    subgroupBarrier();
    [[unroll]] for (uint at = 0; at < DOWN * SCORES_ACROSS; at++) {
        uint i = at / SCORES_ACROSS, j = at % SCORES_ACROSS;
        Sums weights = scores[at] - references[i];
        [[unroll]] for (uint e = 0; e < weights.length(); e++) weights[e] = exp2(weights[e]);
        uint start = scratch + i * FRAGMENT_M * WEIGHTS_PITCH + j * FRAGMENT_N / 8;
        coopMatStore(HalfSums(weights), tiles, start, WEIGHTS_PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
}

void multiply_values() {
    [[unroll]] for (uint key = 0; key < TILE_KEYS; key += FRAGMENT_K) {
        Left weights[DOWN];
        [[unroll]] for (uint i = 0; i < DOWN; i++) {
            coopMatLoad(weights[i], tiles, scratch + i * FRAGMENT_M * WEIGHTS_PITCH + key / 8, WEIGHTS_PITCH, ROW_MAJOR);
            totals[i] = coopMatMulAdd(weights[i], Right(1.0), totals[i]);
        }
        [[unroll]] for (uint j = 0; j < RESULTS_ACROSS; j++) {
            Right values;
            coopMatLoad(values, tiles, VALUES + key * VALUE_PITCH + j * FRAGMENT_N / 8, VALUE_PITCH, ROW_MAJOR);
            [[unroll]] for (uint i = 0; i < DOWN; i++) {
                results[i * RESULTS_ACROSS + j] = coopMatMulAdd(weights[i], values, results[i * RESULTS_ACROSS + j]);
            }
        }
    }
}

void emit_results(uint i) {
    [[unroll]] for (uint e = 0; e < totals[i].length(); e++) {
        float inverse = inverse_total(totals[i][e]);
        [[unroll]] for (uint j = 0; j < RESULTS_ACROSS; j++) results[i * RESULTS_ACROSS + j][e] *= inverse;
    }
    const uint quads = TILE_KEYS / 4;
    [[unroll]] for (uint first = 0; first < RESULTS_ACROSS; first += SCORES_ACROSS) {
        subgroupBarrier();
        [[unroll]] for (uint j = first; j < min(first + SCORES_ACROSS, RESULTS_ACROSS); j++) {
            coopMatStore(results[i * RESULTS_ACROSS + j], tiles, scratch + (j - first) * FRAGMENT_N / 4, FLOATS_PITCH, ROW_MAJOR);
        }
        subgroupBarrier();
        for (uint index = gl_SubgroupInvocationID; index < FRAGMENT_M * quads; index += SUBGROUP_SIZE) {
            uint row = index / quads, quad = index % quads;
            vec4 values = uintBitsToFloat(tiles[scratch + row * FLOATS_PITCH + quad]);
            emit_quad(first_own_query + i * FRAGMENT_M + row, first * FRAGMENT_N + quad * 4, values);
        }
    }
}

void main() {
    if (!locate_tile()) return;
    scratch = SCRATCHES + gl_SubgroupID * SCRATCH_SIZE;
    first_own_query = first_query + gl_SubgroupID * ROWS;
    fetch_tile(0);
    load_queries();
    [[unroll]] for (uint i = 0; i < DOWN * RESULTS_ACROSS; i++) results[i] = Sums(0);
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        references[i] = Sums(LOWEST);
        totals[i] = Sums(0);
    }

    for (uint first_key = 0; first_key < end_key; first_key += TILE_KEYS) {
        share_tile();
        fetch_tile(first_key + TILE_KEYS);
        multiply_keys();
        if (MASKED || first_key + TILE_KEYS > (CAUSAL ? min(first_own_query + 1, p.keys) : p.keys)) {
            [[unroll]] for (uint i = 0; i < DOWN; i++) add_bias(i, first_key);
        }
        [[unroll]] for (uint i = 0; i < DOWN; i++) raise_references(i);
        share_weights();
        multiply_values();
    }
    [[unroll]] for (uint i = 0; i < DOWN; i++) emit_results(i);
}

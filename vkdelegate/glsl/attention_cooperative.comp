#version 450
// Flash attention on cooperative matrices. A subgroup takes one fragment's height of queries, and
// holds their scores for one tile of keys at a time in registers.
//
// No invocation knows which rows its elements of a fragment belong to. So each row's reference
// score and total are fragments too, repeated along the row. The reference need only be near the
// row's maximum; it is raised, through shared memory, only when a score exceeds it by HEADROOM.
#include "lib/cooperative.glsl"
#include "attention/operands.glsl"

const float HEADROOM = 8;  // weights stay below 256, far inside float16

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

uint scratch, first_own_query;
uvec4 keys_fetched[KEY_LOADS], values_fetched[VALUE_LOADS];
Left queries[KEY_STEPS];
Sums scores[SCORES], results[RESULTS], reference, total;

// Elements are touched only in these. In a loop over an array, the array would leave the registers.
Sums maximum(Sums a, Sums b) {
    [[unroll]] for (int e = 0; e < a.length(); e++) a[e] = max(a[e], b[e]);
    return a;
}

Sums power_of_two(Sums exponents) {
    [[unroll]] for (int e = 0; e < exponents.length(); e++) exponents[e] = exp2(exponents[e]);
    return exponents;
}

Sums inverse_totals(Sums totals) {
    [[unroll]] for (int e = 0; e < totals.length(); e++) totals[e] = inverse_total(totals[e]);
    return totals;
}

bool any_above(Sums values, float limit) {
    float most = LOWEST;
    [[unroll]] for (int e = 0; e < values.length(); e++) most = max(most, values[e]);
    return subgroupAny(most > limit);
}

void load_queries() {
    [[unroll]] for (uint first = 0; first < TILE_QUERIES * KEY_CHUNKS; first += GROUP_SIZE) {
        uint row = (first + invocation_index()) / KEY_CHUNKS, chunk = (first + invocation_index()) % KEY_CHUNKS;
        uint address = query_start + min(first_query + row, p.queries - 1) * p.query_strides[2];
        uvec4 halves = chunk < KEY_WIDTH / 8 ? query_quads[address / 8 + chunk] : uvec4(0);
        if (has_turn(first / GROUP_SIZE, TILE_QUERIES * KEY_CHUNKS)) tiles[row * KEY_PITCH + chunk] = halves;
    }
    barrier();
    [[unroll]] for (uint step = 0; step < KEY_STEPS; step++) {
        coopMatLoad(queries[step], tiles, gl_SubgroupID * FRAGMENT_M * KEY_PITCH + step * FRAGMENT_K / 8, KEY_PITCH, ROW_MAJOR);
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
        if (has_turn(i, TILE_KEYS * KEY_CHUNKS)) tiles[index / KEY_CHUNKS * KEY_PITCH + index % KEY_CHUNKS] = keys_fetched[i];
    }
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index();
        if (has_turn(i, TILE_KEYS * VALUE_CHUNKS)) tiles[VALUES + index / VALUE_CHUNKS * VALUE_PITCH + index % VALUE_CHUNKS] = values_fetched[i];
    }
    barrier();
}

void multiply_keys() {
    [[unroll]] for (uint j = 0; j < SCORES; j++) scores[j] = Sums(0);
    [[unroll]] for (uint step = 0; step < KEY_STEPS; step++) {
        [[unroll]] for (uint j = 0; j < SCORES; j++) {
            Right keys;
            coopMatLoad(keys, tiles, j * FRAGMENT_N * KEY_PITCH + step * FRAGMENT_K / 8, KEY_PITCH, COLUMN_MAJOR);
            scores[j] = coopMatMulAdd(queries[step], keys, scores[j]);
        }
    }
    [[unroll]] for (uint j = 0; j < SCORES; j++) scores[j] = scores[j] * (p.scale * LOG2_E);
}

void add_bias(uint first_score, uint first_key) {
    subgroupBarrier();
    [[unroll]] for (uint first = 0; first < FRAGMENT_M * QUADS; first += SUBGROUP_SIZE) {
        uint row = (first + gl_SubgroupInvocationID) / QUADS, quad = (first + gl_SubgroupInvocationID) % QUADS;
        vec4 bias = score_bias(first_own_query + row, first_key + first_score * FRAGMENT_N + quad * 4);
        if (FRAGMENT_M * QUADS >= SUBGROUP_SIZE || row < FRAGMENT_M) tiles[scratch + row * PITCH + quad] = floatBitsToUint(bias);
    }
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < SCRATCH_SUMS; j++) {
        Sums bias;
        coopMatLoad(bias, tiles, scratch + j * FRAGMENT_N / 4, PITCH, ROW_MAJOR);
        scores[first_score + j] += bias;
    }
}

Sums row_maxima(Sums fragment) {
    subgroupBarrier();
    coopMatStore(fragment, tiles, scratch, PITCH, ROW_MAJOR);
    subgroupBarrier();
    for (uint row = gl_SubgroupInvocationID; row < FRAGMENT_M; row += SUBGROUP_SIZE) {
        uint start = scratch + row * PITCH;
        vec4 most = vec4(LOWEST);
        [[unroll]] for (uint quad = 0; quad < FRAGMENT_N / 4; quad++) most = max(most, uintBitsToFloat(tiles[start + quad]));
        most = vec4(max(max(most.x, most.y), max(most.z, most.w)));
        [[unroll]] for (uint quad = 0; quad < FRAGMENT_N / 4; quad++) tiles[start + quad] = floatBitsToUint(most);
    }
    subgroupBarrier();
    coopMatLoad(fragment, tiles, scratch, PITCH, ROW_MAJOR);
    return fragment;
}

void raise_reference() {
    Sums highest = reference;
    [[unroll]] for (uint j = 0; j < SCORES; j++) highest = maximum(highest, scores[j]);
    if (!any_above(highest - reference, HEADROOM)) return;
    highest = row_maxima(highest);
    Sums shrink = power_of_two(reference - highest);
    total = total * shrink;
    [[unroll]] for (uint j = 0; j < RESULTS; j++) results[j] = results[j] * shrink;
    reference = highest;
}

// Sums become left operands only by way of shared memory.
void share_weights() {
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < SCORES; j++) {
        HalfSums weights = HalfSums(power_of_two(scores[j] - reference));
        coopMatStore(weights, tiles, scratch + j * FRAGMENT_N / 8, PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
}

void multiply_values() {
    [[unroll]] for (uint step = 0; step < VALUE_STEPS; step++) {
        Left weights;
        coopMatLoad(weights, tiles, scratch + step * FRAGMENT_K / 8, PITCH, ROW_MAJOR);
        total = coopMatMulAdd(weights, Right(1.0), total);
        [[unroll]] for (uint j = 0; j < RESULTS; j++) {
            Right values;
            coopMatLoad(values, tiles, VALUES + step * FRAGMENT_K * VALUE_PITCH + j * FRAGMENT_N / 8, VALUE_PITCH, ROW_MAJOR);
            results[j] = coopMatMulAdd(weights, values, results[j]);
        }
    }
}

void emit_pass(uint pass) {
    Sums inverse = inverse_totals(total);
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < RESULTS; j++) {
        if (j / SCRATCH_SUMS != pass) continue;
        coopMatStore(results[j] * inverse, tiles, scratch + j % SCRATCH_SUMS * FRAGMENT_N / 4, PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
    for (uint index = gl_SubgroupInvocationID; index < FRAGMENT_M * QUADS; index += SUBGROUP_SIZE) {
        uint row = index / QUADS, quad = index % QUADS;
        vec4 values = uintBitsToFloat(tiles[scratch + row * PITCH + quad]);
        emit_quad(first_own_query + row, (pass * QUADS + quad) * 4, values);
    }
}

void main() {
    if (!locate_tile()) return;
    scratch = SCRATCHES + gl_SubgroupID * FRAGMENT_M * PITCH;
    first_own_query = first_query + gl_SubgroupID * FRAGMENT_M;
    fetch_tile(0);
    load_queries();
    [[unroll]] for (uint j = 0; j < RESULTS; j++) results[j] = Sums(0);
    reference = Sums(LOWEST);
    total = Sums(0);

    uint first_key = 0, first_hidden_key = CAUSAL ? min(first_own_query + 1, p.keys) : p.keys;
    do {
        share_tile();
        fetch_tile(first_key + TILE_KEYS);
        multiply_keys();
        if (MASKED || first_key + TILE_KEYS > first_hidden_key) {
            // No loop: drivers unroll none that has a barrier in it.
            add_bias(0, first_key);
            add_bias(SCRATCH_SUMS, first_key);
        }
        raise_reference();
        share_weights();
        multiply_values();
    } while ((first_key += TILE_KEYS) < end_key);
    for (uint pass = 0; pass * SCRATCH_SUMS < RESULTS; pass++) emit_pass(pass);
}

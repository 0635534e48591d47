// Makes a head's query from the input of its linear layer.
// The source's parts are then of DEPTH: the facts; that input; and a norm's gain and bias.

const uint NO_NORM = 0, RMS_NORM = 1, LAYER_NORM = 2;
layout(constant_id = 10) const uint NORM = NO_NORM;
layout(constant_id = 11) const uint DEPTH = 512;  // a multiple of 4 * STRETCHES
layout(constant_id = 12) const uint LOADS = 8;  // of 16 bytes, which an invocation has in flight
layout(constant_id = 13) const bool HAS_OFFSETS = false;

const uint ROW_QUADS = DEPTH / 4, FETCHED_QUADS = (NORM + 1) * ROW_QUADS, STRETCHES = 16;
const uint CHUNK_QUADS = weights_type == FLOAT32 ? 1 : 2, CHUNKS = ROW_QUADS / CHUNK_QUADS;
// SHARERS invocations each sum a share of one column.
const uint SHARERS = CHUNKS / LOADS, SHARES = WIDTH * SHARERS, SHARE_PITCH = WIDTH + 4;

shared vec4 fetched[FETCHED_QUADS], inputs[ROW_QUADS];
shared vec2 moments[STRETCHES];
shared float shares[SHARERS * SHARE_PITCH];

uvec4 chunks[LOADS];

void fetch_chunks(uint share) {
    uint first = p.weights_offset / (4 * CHUNK_QUADS) + (head * WIDTH + min(share / SHARERS, WIDTH - 1)) * CHUNKS;
    [[unroll]] for (uint i = 0; i < LOADS; i++) chunks[i] = weights_quads[first + i * SHARERS + share % SHARERS];
}

void fetch_source(uint row) {
    for (uint at = invocation_index(); at <= FETCHED_QUADS; at += GROUP_SIZE) {
        vec4 values = fetch4(row, at < FETCHED_QUADS ? DEPTH + at * 4 : 0, DEPTH + FETCHED_QUADS * 4, 0);
        if (at < FETCHED_QUADS) fetched[at] = values;
        else given[FACTS] = values;
    }
    barrier();
}

// The mean of a stretch of the input, and the mean of the squares around that.
vec2 moments_of(uint stretch) {
    vec4 totals = vec4(0), squares = vec4(0);
    [[unroll]] for (uint i = 0; i < ROW_QUADS / STRETCHES; i++) totals += fetched[i * STRETCHES + stretch];
    float mean = NORM == LAYER_NORM ? dot(totals, vec4(float(STRETCHES) / DEPTH)) : 0;
    [[unroll]] for (uint i = 0; i < ROW_QUADS / STRETCHES; i++) {
        vec4 apart = fetched[i * STRETCHES + stretch] - mean;
        squares += apart * apart;
    }
    return vec2(mean, dot(squares, vec4(float(STRETCHES) / DEPTH)));
}

vec4 normalized(uint quad) {
    vec2 means = vec2(0);
    [[unroll]] for (uint i = 0; i < STRETCHES; i++) means += moments[i] / STRETCHES;
    [[unroll]] for (uint i = 0; i < STRETCHES; i++) means.y += (moments[i].x - means.x) * (moments[i].x - means.x) / STRETCHES;
    vec4 scaled = (fetched[quad] - means.x) * inversesqrt(means.y + p.epsilon) * fetched[(ROW_QUADS + quad) % FETCHED_QUADS];
    return NORM == LAYER_NORM ? scaled + fetched[(2 * ROW_QUADS + quad) % FETCHED_QUADS] : scaled;
}

// The quads of a chunk lie apart in `inputs`, to avoid bank conflicts.
void share_inputs() {
    if (NORM != NO_NORM) {
        if (invocation_index() < STRETCHES) moments[invocation_index()] = moments_of(invocation_index());
        barrier();
    }
    for (uint at = invocation_index(); at < ROW_QUADS; at += GROUP_SIZE) {
        inputs[at % CHUNK_QUADS * CHUNKS + at / CHUNK_QUADS] = NORM == NO_NORM ? fetched[at] : normalized(at);
    }
    barrier();
}

vec4 times_inputs(uvec4 chunk, uint at) {
    if (CHUNK_QUADS == 1) return uintBitsToFloat(chunk) * inputs[at];
    vec4 first = vec4(unpack_pair(chunk.x, weights_type), unpack_pair(chunk.y, weights_type));
    vec4 second = vec4(unpack_pair(chunk.z, weights_type), unpack_pair(chunk.w, weights_type));
    return fma(first, inputs[at], second * inputs[(CHUNK_QUADS - 1) * CHUNKS + at]);
}

void fill_given(uint row) {
    uint column = min(invocation_index(), QUADS - 1) * 4;
    vec4 query = HAS_OFFSETS ? offsets_load4(p.offsets_offset + head * WIDTH + column) : vec4(0);
    fetch_chunks(invocation_index());
    fetch_source(row);
    share_inputs();
    [[unroll]] for (uint turn = 0; turn < ceil_div(SHARES, GROUP_SIZE); turn++) {
        uint share = turn * GROUP_SIZE + invocation_index();
        uvec4 held[LOADS];
        [[unroll]] for (uint i = 0; i < LOADS; i++) held[i] = chunks[i];
        if ((turn + 1) * GROUP_SIZE < SHARES) fetch_chunks(share + GROUP_SIZE);
        vec4 sum = vec4(0);
        [[unroll]] for (uint i = 0; i < LOADS; i++) sum += times_inputs(held[i], i * SHARERS + share % SHARERS);
        if (has_turn(turn, SHARES)) shares[share % SHARERS * SHARE_PITCH + share / SHARERS] = dot(sum, vec4(1));
    }
    barrier();
    if (invocation_index() >= QUADS) return;
    [[unroll]] for (uint i = 0; i < 4 * SHARERS; i++) query[i % 4] += shares[i / 4 * SHARE_PITCH + column + i % 4];
    given[QUERY * QUADS + invocation_index()] = query;
}

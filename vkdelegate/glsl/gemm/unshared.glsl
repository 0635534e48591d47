// B as fragment_order.comp has packed it. An invocation's part of a fragment is then one chunk,
// which goes straight to its registers. Each is fetched again as soon as it has been multiplied.

const uint OWN_STEPS = DEPTH / FRAGMENT_K;

uvec4 own_chunks[OWN_STEPS * ACROSS];

// After the last step, `step_k` may have wrapped around.
void fetch_own(uint step) {
    uint depth = min(step_k, p.k - TILE_K) + subgroup_k * DEPTH;
    [[unroll]] for (uint j = 0; j < ACROSS; j++) {
        uint column = min(first_n + (subgroup_n * ACROSS + j) * FRAGMENT_N, p.n - FRAGMENT_N);
        uint first = (p.b_offset + column * p.k) / CHUNK + gl_SubgroupInvocationID;
        own_chunks[step * ACROSS + j] = b_quads[first + (depth / FRAGMENT_K + step) * SUBGROUP_SIZE];
    }
}

Right as_right(uvec4 chunk) {
    Right right;
    [[unroll]] for (int e = 0; e < right.length(); e++) right[e] = unpackFloat2x16(chunk[e / 2 % 4])[e % 2];
    return right;
}

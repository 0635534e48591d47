// Sums each step along K in float16, two products at a time, and the steps in float32.
// A tile in which float16's range may have been too small is done again in float32.

const uint SMALLEST_TRUSTED = 0x3A800000u;  // 2^-10: below it, what underflows could matter

bool in_halves;
shared bool is_doubtful;

f16vec4 shared_halves(uint slot) { return f16vec4(unpackFloat2x16(halves[slot].x), unpackFloat2x16(halves[slot].y)); }

f16vec4 step_sums[DOWN * ACROSS];

void multiply_halves(uint depth) {
    f16mat4 blocks[ACROSS];
    [[unroll]] for (uint j = 0; j < ACROSS; j++) {
        [[unroll]] for (uint c = 0; c < 4; c++) blocks[j][c] = shared_halves(b_slot(depth, own_quad(j), c));
        if (!B_IS_K_BY_N) blocks[j] = transpose(blocks[j]);
    }
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        f16vec4 left = shared_halves(a_slot(depth, own_row(i)));
        [[unroll]] for (uint c = 0; c < 4; c++) {
            [[unroll]] for (uint j = 0; j < ACROSS; j++) {
                step_sums[i * ACROSS + j] = fma(f16vec4(left[c]), blocks[j][c], step_sums[i * ACROSS + j]);
            }
        }
    }
}

void multiply_step() {
    if (!in_halves) {
        [[dont_unroll]] for (uint depth = 0; depth < A_ROW_CHUNKS; depth++) multiply_floats(depth);
        return;
    }
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) step_sums[i] = f16vec4(0);
    [[dont_unroll]] for (uint first = 0; first < A_ROW_CHUNKS; first += UNROLLED) {
        [[unroll]] for (uint depth = 0; depth < UNROLLED; depth++) multiply_halves(first + depth);
    }
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] += vec4(step_sums[i]);
}

// Whether this invocation's part of each row is finite, and not all tiny.
bool sums_are_trusted() {
    bool trusted = true;
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        uvec4 sizes = uvec4(0);
        [[unroll]] for (uint j = 0; j < ACROSS; j++) sizes = max(sizes, floatBitsToUint(sums[i * ACROSS + j]) & 0x7FFFFFFFu);
        uint largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
        trusted = trusted && largest >= SMALLEST_TRUSTED && largest < 0x7F800000u;
    }
    return trusted;
}

void multiply_all() {
    if (invocation_index() == 0) is_doubtful = false;
    in_halves = true;
    multiply_steps();
    if (!sums_are_trusted()) is_doubtful = true;
    barrier();
    if (!is_doubtful) return;
    in_halves = false;
    start_tile();
    multiply_steps();
}

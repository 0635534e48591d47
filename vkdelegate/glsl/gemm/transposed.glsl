// Holds both operands with K as the slow dimension, so that each k is one outer product of quads.
// There are two copies: one step is stored while the one before it is multiplied, with one barrier.

// For each chunk along K, a run of A's quads of rows and one of B's quads of columns, each k in turn.
// The spare slots spread the scattered stores over the banks.
const uint SPARE = A_ROW_CHUNKS >= 8 ? 1 : 2, ROWS_PITCH = TILE_M + SPARE, COLUMNS_PITCH = TILE_N + SPARE;
const uint COPY_SLOTS = A_ROW_CHUNKS * (ROWS_PITCH + COLUMNS_PITCH);
shared vec4 copies[K_MAJOR ? 2 * COPY_SLOTS : 1];

uint rows_slot(uint depth, uint k, uint quad) { return depth * ROWS_PITCH + k * (TILE_M / 4) + quad; }
uint columns_slot(uint depth, uint k, uint quad) { return A_ROW_CHUNKS * ROWS_PITCH + depth * COLUMNS_PITCH + column_slot(quad, k); }

void share_transposed(uint copy) {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uint row = a_place(i).x;
        vec4 values = a_decoded(a_fetched[i]);
        if (!moves_a(i)) continue;
        [[unroll]] for (uint k = 0; k < 4; k++) copies[copy + rows_slot(a_place(i).y, k, row / 4)][row % 4] = values[k];
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint row = b_place(i).x, chunk = b_place(i).y;
        vec4 values = b_decoded(b_fetched[i]);
        if (!moves_b(i)) continue;
        if (B_IS_K_BY_N) copies[copy + columns_slot(row / 4, row % 4, chunk)] = values;
        else [[unroll]] for (uint k = 0; k < 4; k++) copies[copy + columns_slot(chunk, k, row / 4)][row % 4] = values[k];
    }
}

void multiply_transposed(uint copy) {
    [[unroll]] for (uint k = 0; k < TILE_K; k++) {
        vec4 rights[ACROSS];
        [[unroll]] for (uint j = 0; j < ACROSS; j++) rights[j] = copies[copy + columns_slot(k / 4, k % 4, own_quad(j))];
        [[unroll]] for (uint first = 0; first < DOWN; first += 4) {
            vec4 left = copies[copy + rows_slot(k / 4, k % 4, own_row(first) / 4)];
            [[unroll]] for (uint at = 0; at < 4 * ACROSS; at++) {
                sums[first * ACROSS + at] = fma(vec4(left[at / ACROSS]), rights[at % ACROSS], sums[first * ACROSS + at]);
            }
        }
    }
}

// As multiply_steps in tiles.glsl, with the fetches one step further ahead.
void multiply_transposed_steps() {
    fetch_step(true);
    share_transposed(0);
    bool has_fetched = step_k > first_k, has_shared;
    step_back(has_fetched);
    fetch_step(false);
    uint copy = 0;
    [[dont_unroll]] do {
        barrier();
        share_transposed(COPY_SLOTS - copy);
        has_shared = has_fetched;
        has_fetched = has_fetched && step_k > first_k;
        step_back(has_fetched);
        fetch_step(false);
        multiply_transposed(copy);
        copy = COPY_SLOTS - copy;
    } while (has_shared);
}

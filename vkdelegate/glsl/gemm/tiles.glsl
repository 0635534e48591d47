// What the matrix-product kernels share: which tile a workgroup has, and fetching its operands.
// A is M by K, or an image whose windows are the rows. B is N by K, or K by N. Rows are contiguous
// and move in chunks of CHUNK elements, which is what addresses count here. The includer defines
// CHUNK, `Chunk`, `a_chunk` and `b_chunk`. The sink is [split, batch, M] by N.

#include "chain/chain.glsl"
#include "lib/grid.glsl"
#include "lib/window.glsl"

#ifndef NO_CHUNK
#define NO_CHUNK Chunk(0)
#endif

layout(constant_id = 0) const uint TILE_M = 64;
layout(constant_id = 1) const uint TILE_N = 64;
layout(constant_id = 2) const uint TILE_K = 32;
layout(constant_id = 3) const bool B_IS_K_BY_N = false;
// The length of one tap's run along K in a convolution, or 0 in a plain product.
layout(constant_id = 4) const uint CHANNELS = 0;
// Without matrix units, the width of the grid of invocations. See grid.glsl.
layout(constant_id = 5) const uint GRID_N = 16;
// Each invocation then fetches all that it multiplies: one chunk of its rows, and a 4 by 4 block of B.
layout(constant_id = 6) const bool UNSHARED = false;
// With matrix units, B may bypass all of this. See unshared.glsl.
layout(constant_id = 14) const bool B_IS_UNSHARED = false;

const uint A_ROW_CHUNKS = TILE_K / CHUNK;
const uint B_ROW_CHUNKS = (B_IS_K_BY_N ? TILE_N : TILE_K) / CHUNK;
const uint B_ROWS = B_IS_K_BY_N ? TILE_K : TILE_N;
const uint GRID_M = GROUP_SIZE / GRID_N;
// How many rows lie between an invocation's loads.
const uint A_GAP = UNSHARED ? GRID_M : GROUP_SIZE / A_ROW_CHUNKS, B_GAP = UNSHARED ? 1 : GROUP_SIZE / B_ROW_CHUNKS;
const uint A_LOADS = (TILE_M + A_GAP - 1) / A_GAP, B_LOADS = UNSHARED ? 4 : (B_ROWS + B_GAP - 1) / B_GAP;
const uint BAND = 16;

// Where an invocation reads an operand. Its loads are `gap` apart, and none goes beyond `last`: rows
// beyond the edge repeat the last one, and their results are never emitted.
struct Cursor { uint first, gap, last; };

uint first_m, first_n, first_k, end_k, first_sink_row;
uint step_k;  // where the step that was fetched last begins
Cursor a_cursor, b_cursor;
ivec4 a_origins[A_LOADS];
Chunk a_fetched[A_LOADS], b_fetched[B_LOADS];

// The row and the chunk of a tile that this invocation moves with its `load`th load.
uvec2 place(uint load, uint row_chunks) {
    uint row = invocation_index() / row_chunks;
    // Short rows that are stored together must lie four apart, or else they share a bank.
    if (CHUNK == 8 && row_chunks == 4 && GROUP_SIZE % 32 == 0) row = row & ~7u | row % 2 * 4 | row / 2 % 4;
    return uvec2(row + load * (GROUP_SIZE / row_chunks), invocation_index() % row_chunks);
}

uvec2 a_place(uint load) { return UNSHARED ? uvec2(grid_place(GRID_N).x + load * A_GAP, 0) : place(load, A_ROW_CHUNKS); }

uvec2 b_place(uint load) {
    if (!UNSHARED) return place(load, B_ROW_CHUNKS);
    return B_IS_K_BY_N ? uvec2(load, grid_place(GRID_N).y) : uvec2(grid_place(GRID_N).y * 4 + load, 0);
}

bool moves_a(uint load) { return UNSHARED || has_turn(load, TILE_M * A_ROW_CHUNKS); }
bool moves_b(uint load) { return UNSHARED || (!B_IS_UNSHARED && has_turn(load, B_ROWS * B_ROW_CHUNKS)); }

// Groups walk along the longer side in bands, so that those that run together share both operands.
uvec2 tile_at(uint index, uint short_side, uint long_side) {
    uint first = short_side <= BAND ? 0 : quotient(index, BAND * long_side) * BAND;
    uint width = min(BAND, short_side - first), within = index - first * long_side, along = quotient(within, width);
    return uvec2(first + within - along * width, along);
}

Cursor cursor_at(uint start, uint stride, uvec2 first, uint rows, uint gap) {
    uint column = start / CHUNK + first.y, pitch = stride / CHUNK;
    return Cursor(column + first.x * pitch, gap * pitch, column + (rows - 1) * pitch);
}

// Returns false in a spare workgroup.
bool locate_tile() {
    uint down = ceil_div(p.m, TILE_M), across = ceil_div(p.n, TILE_N);
    uint product = quotient(group_index(), down * across), split = 0, outer = 0, inner = 0;
    if (product != 0) {  // a small product should not wait for these divisions
        split = quotient(product, p.batches);
        uint batch = product - split * p.batches;
        outer = quotient(batch, p.inner_batches);
        inner = batch - outer * p.inner_batches;
    }
    uvec2 tile = tile_at(group_index() - product * down * across, min(down, across), max(down, across));
    first_m = (down <= across ? tile.x : tile.y) * TILE_M;
    first_n = (down <= across ? tile.y : tile.x) * TILE_N;
    first_k = split * p.split_length;  // a multiple of TILE_K
    end_k = min(first_k + p.split_length, p.k);
    first_sink_row = product * p.m;
    step_k = (end_k - 1) / TILE_K * TILE_K;

    uint a_start = p.a_offset + outer * p.a_strides[0] + inner * p.a_strides[1];
    if (CHANNELS == 0) {
        a_cursor = cursor_at(a_start + step_k, p.a_strides[2], a_place(0) + uvec2(first_m, 0), p.m, A_GAP);
    } else {
        a_cursor.first = a_start / CHUNK;
        [[unroll]] for (uint i = 0; i < A_LOADS; i++) a_origins[i] = window_origin(min(first_m + a_place(i).x, p.m - 1));
    }
    uint matrix = CHOOSES && first_k < p.k ? uint(fetch4(inner, 0, 1, 0).x) : inner;
    uint b_start = p.b_offset + outer * p.b_strides[0] + matrix * p.b_strides[1];
    if (B_IS_K_BY_N) {
        uint chunk = min(first_n / CHUNK + b_place(0).y, p.n / CHUNK - 1);
        b_cursor = cursor_at(b_start, p.b_strides[2], uvec2(step_k + b_place(0).x, chunk), end_k, B_GAP);
    } else {
        b_cursor = cursor_at(b_start + step_k, p.b_strides[2], b_place(0) + uvec2(first_n, 0), p.n, B_GAP);
    }
    return first_k < p.k;
}

uint address_of(Cursor cursor, uint load) { return min(cursor.first + load * cursor.gap, cursor.last); }

// Starts loading a step into registers. Only a ragged one can reach beyond K, which reads as zero.
void fetch_step(bool is_ragged) {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uint column = step_k / CHUNK + a_place(i).y, address = address_of(a_cursor, i);
        bool inside = moves_a(i) && ((!is_ragged && CHANNELS == 0) || column * CHUNK < end_k);
        if (CHANNELS != 0) {
            const uint tap_chunks = CHANNELS == 0 ? 1 : CHANNELS / CHUNK;
            uint pixel, tap = column / tap_chunks;
            inside = window_pixel(a_origins[i], tap, pixel) && inside;
            address = pixel * (p.a_strides[2] / CHUNK) + (a_cursor.first + column - tap * tap_chunks);
        }
        a_fetched[i] = inside ? a_chunk(address) : NO_CHUNK;
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint depth = step_k + (B_IS_K_BY_N ? b_place(i).x : b_place(i).y * CHUNK);
        bool inside = moves_b(i) && (!is_ragged || depth < end_k);
        b_fetched[i] = inside ? b_chunk(address_of(b_cursor, i)) : NO_CHUNK;
    }
}

// There is a fetch after the last step too, since a branch would make NVIDIA's compiler copy what
// is fetched, and so wait for it. That one stays at the start of the operands, but for an image's:
// it takes the step before this split's, or nothing where `step_k` wraps around.
void step_back(bool more) {
    step_k -= TILE_K;
    if (CHANNELS == 0) {
        a_cursor.first -= A_ROW_CHUNKS;
        a_cursor.last = more ? a_cursor.last - A_ROW_CHUNKS : 0;
    }
    b_cursor.first -= B_IS_K_BY_N ? TILE_K * (p.b_strides[2] / CHUNK) : B_ROW_CHUNKS;
    b_cursor.last -= B_IS_K_BY_N ? 0 : B_ROW_CHUNKS;
    if (!more) b_cursor.first = b_cursor.last = p.b_offset / CHUNK;
}

// The includer defines these: storing what was fetched in shared memory, and multiplying it.
void share_step();
void multiply_step();

// Each step is fetched while the one before it is multiplied. They go backwards along K, so that
// the ragged one comes first and the loop checks no bounds.
void multiply_steps() {
    fetch_step(true);
    bool more;
    [[dont_unroll]] do {
        barrier();
        share_step();
        barrier();
        more = step_k > first_k;
        step_back(more);
        fetch_step(false);
        multiply_step();
    } while (more);
}

// What both matrix-product kernels share: which tile a workgroup has, and fetching its operands.
// A is M by K, or an image whose windows are the rows. B is N by K, or K by N. Rows are contiguous
// and move in chunks of CHUNK elements; the includer defines that, `Chunk`, `a_chunk` and `b_chunk`.
// The sink is [split, batch, M] by N.

#include "chain/chain.glsl"
#include "lib/window.glsl"

layout(constant_id = 0) const uint TILE_M = 64;
layout(constant_id = 1) const uint TILE_N = 64;
layout(constant_id = 2) const uint TILE_K = 32;
layout(constant_id = 3) const bool B_IS_K_BY_N = false;
// The length of one tap's run along K in a convolution, or 0 in a plain product.
layout(constant_id = 4) const uint CHANNELS = 0;

const uint A_ROW_CHUNKS = TILE_K / CHUNK;
const uint B_ROW_CHUNKS = (B_IS_K_BY_N ? TILE_N : TILE_K) / CHUNK;
const uint B_ROWS = B_IS_K_BY_N ? TILE_K : TILE_N;
const uint A_LOADS = (TILE_M * A_ROW_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint B_LOADS = (B_ROWS * B_ROW_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint BAND = 8;

uint first_m, first_n, first_k, end_k, first_sink_row;
uint a_start, a_rows[A_LOADS], b_rows[B_LOADS];
ivec4 a_origins[A_LOADS];
Chunk a_fetched[A_LOADS], b_fetched[B_LOADS];

// The row and the chunk of a tile that this invocation moves with its `load`th load.
uvec2 place(uint load, uint row_chunks) {
    uint row = invocation_index() / row_chunks;
    // Short rows that are stored together must lie four apart, or else they share a bank.
    if (CHUNK == 8 && row_chunks == 4 && GROUP_SIZE >= 32) row = row & ~7u | row % 2 * 4 | row / 2 % 4;
    return uvec2(row + load * (GROUP_SIZE / row_chunks), invocation_index() % row_chunks);
}

uvec2 a_place(uint load) { return place(load, A_ROW_CHUNKS); }
uvec2 b_place(uint load) { return place(load, B_ROW_CHUNKS); }
bool moves_a(uint load) { return has_turn(load, TILE_M * A_ROW_CHUNKS); }
bool moves_b(uint load) { return has_turn(load, B_ROWS * B_ROW_CHUNKS); }

// Groups walk along the longer side in bands, so that those that run together share both operands.
uvec2 tile_at(uint index, uint short_side, uint long_side) {
    uint first = short_side <= BAND ? 0 : index / (BAND * long_side) * BAND;
    uint width = min(BAND, short_side - first), within = index - first * long_side;
    return uvec2(first + within % width, within / width);
}

// Returns false in a spare workgroup.
bool locate_tile() {
    uint down = ceil_div(p.m, TILE_M), across = ceil_div(p.n, TILE_N);
    uint index = group_index(), split = 0, outer = 0, inner = 0;
    first_sink_row = 0;
    if (index >= down * across) {  // a small product should not wait for these divisions
        uint product = index / (down * across);
        index -= product * down * across;
        first_sink_row = product * p.m;
        split = product / p.batches;
        uint batch = product - split * p.batches;
        outer = batch / p.inner_batches;
        inner = batch - outer * p.inner_batches;
    }
    uvec2 tile = tile_at(index, min(down, across), max(down, across));
    first_m = (down <= across ? tile.x : tile.y) * TILE_M;
    first_n = (down <= across ? tile.y : tile.x) * TILE_N;
    first_k = split * p.split_length;
    end_k = min(first_k + p.split_length, p.k);

    // Rows beyond the edge repeat the last one; their results are never emitted.
    a_start = p.a_offset + outer * p.a_strides[0] + inner * p.a_strides[1];
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uint row = min(first_m + a_place(i).x, p.m - 1);
        if (CHANNELS == 0) a_rows[i] = a_start + row * p.a_strides[2];
        else a_origins[i] = window_origin(row);
    }
    uint b_start = p.b_offset + outer * p.b_strides[0] + inner * p.b_strides[1];
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        if (B_IS_K_BY_N) b_rows[i] = b_start + min(first_n + b_place(i).y * CHUNK, p.n - CHUNK);
        else b_rows[i] = b_start + min(first_n + b_place(i).x, p.n - 1) * p.b_strides[2];
    }
    return first_k < p.k;
}

// Starts loading the step at `k` into registers. Whatever lies beyond K reads as zero.
void fetch_step(uint k) {
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uint column = k + a_place(i).y * CHUNK, address;
        bool inside = column < end_k && moves_a(i);
        if (CHANNELS == 0) {
            address = a_rows[i] + column;
        } else {
            uint pixel, tap = column / max(CHANNELS, 1);
            inside = window_pixel(a_origins[i], tap, pixel) && inside;
            address = a_start + pixel * p.a_strides[2] + column - tap * CHANNELS;
        }
        a_fetched[i] = inside ? a_chunk(address) : Chunk(0);
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint depth = k + (B_IS_K_BY_N ? b_place(i).x : b_place(i).y * CHUNK);
        uint address = b_rows[i] + (B_IS_K_BY_N ? depth * p.b_strides[2] : depth);
        b_fetched[i] = depth < end_k && moves_b(i) ? b_chunk(address) : Chunk(0);
    }
}

// The includer defines these: storing what was fetched in shared memory, and multiplying it.
void share_step();
void multiply_step();

// Each step is fetched while the one before it is multiplied. The caller fetches the first.
void multiply_steps() {
    uint k = first_k;
    do {
        barrier();
        share_step();
        barrier();
        fetch_step(k += TILE_K);
        multiply_step();
    } while (k < end_k);
}

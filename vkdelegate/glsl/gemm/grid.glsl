// The sums of a product without matrix units. The invocations form a grid over the tile, and each
// keeps every so-manyth row and quad of columns in registers.

// Its rows then come in runs of four. See transposed.glsl.
layout(constant_id = 7) const bool K_MAJOR = false;

const uint ROW_RUN = K_MAJOR ? 4 : 1;
const uint DOWN = TILE_M / GRID_M, ACROSS = TILE_N / 4 / GRID_N;

vec4 sums[DOWN * ACROSS];

uint own_row(uint i) { return (i / ROW_RUN * GRID_M + grid_place(GRID_N).x) * ROW_RUN + i % ROW_RUN; }
uint own_quad(uint j) { return j * GRID_N + grid_place(GRID_N).y; }

// Where a column lies in shared memory, so that neighbouring invocations read neighbouring slots.
uint column_slot(uint quad, uint column) { return column * (TILE_N / 4) + quad; }

// Returns false in a spare workgroup.
bool start_tile() {
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = vec4(0);
    return locate_tile();
}

void emit_quad(uint tile_row, uint tile_column, vec4 values) {
    uint row = first_m + tile_row, column = first_n + tile_column;
    if (row < p.m && column < p.n) emit4(first_sink_row + row, column, p.n, values);
}

// The sums shift through the first row, so that the epilogue's code exists only once a quad.
void emit_tile() {
    [[dont_unroll]] for (uint i = 0; i < DOWN; i++) {
        [[unroll]] for (uint j = 0; j < ACROSS; j++) emit_quad(own_row(i), own_quad(j) * 4, sums[j]);
        [[unroll]] for (uint j = ACROSS; j < DOWN * ACROSS; j++) sums[j - ACROSS] = sums[j];
    }
}

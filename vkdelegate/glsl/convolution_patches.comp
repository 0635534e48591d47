#version 450
// A convolution on cooperative matrices, whose stride and dilation within a plane are 1. A workgroup
// computes a block of pixels, one fragment wide. It holds the patch of the image under that block in
// shared memory, a few channels at a time, so that one load serves every tap.
//
// A step is one tap in depth and TILE_K channels. The filters are [step, filter, tap, TILE_K], and the
// sink is [split, pixel] by filter.
#include "lib/cooperative.glsl"

layout(push_constant) uniform Parameters {
    uint n, planes, splits, split_length;  // the planes of all images, and the steps of a split
    uint image_offset, filters_offset;
    uint input_size[3], output_size[3];
    uint chain[20];
} p;

INPUT(0, image)
INPUT(1, filters)

#include "chain/chain.glsl"
#include "lib/window.glsl"

layout(constant_id = 0) const uint TILE_ROWS = 8;
layout(constant_id = 1) const uint TILE_N = 64;
layout(constant_id = 2) const uint TILE_K = 16;
layout(constant_id = 4) const uint CHANNELS = 16;
layout(constant_id = 10) const uint SUBGROUPS_M = 4;
layout(constant_id = 11) const uint SUBGROUPS_N = 1;

const uint DOWN = TILE_ROWS / SUBGROUPS_M, ACROSS = TILE_N / SUBGROUPS_N / FRAGMENT_N;
const uint TAPS_X = uint(SIZE_X), TAPS_Y = uint(SIZE_Y), STEPS_IN_PLANE = CHANNELS / TILE_K;
const uint PATCH_WIDTH = FRAGMENT_M + TAPS_X - 1, PATCH_PIXELS = PATCH_WIDTH * (TILE_ROWS + TAPS_Y - 1);

// Sizes in 16-byte chunks. Odd pitches avoid bank conflicts.
const uint PIXEL_CHUNKS = TILE_K / 8, FILTER_CHUNKS = TAPS_X * TAPS_Y * PIXEL_CHUNKS;
const uint PIXEL_PITCH = PIXEL_CHUNKS | 1, FILTER_PITCH = FILTER_CHUNKS | 1;
const uint PATCH_SIZE = PATCH_PIXELS * PIXEL_PITCH, OPERANDS_SIZE = PATCH_SIZE + TILE_N * FILTER_PITCH;
const uint QUADS = ACROSS * FRAGMENT_N / 4, SUMS_PITCH = QUADS + 2;
const uint SUMS_SIZE = SUBGROUPS_M * SUBGROUPS_N * FRAGMENT_M * SUMS_PITCH;
const uint PATCH_LOADS = (PATCH_PIXELS * PIXEL_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint FILTER_LOADS = (TILE_N * FILTER_CHUNKS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint OUTSIDE = ~0u;

shared uvec4 tiles[OPERANDS_SIZE > SUMS_SIZE ? OPERANDS_SIZE : SUMS_SIZE];

uint split, plane, first_y, first_x, first_n, subgroup_m, subgroup_n;
uint first_plane;  // of this image, in the input
int first_z;
uint places[PATCH_LOADS];  // of an invocation's loads, within a plane
uvec4 patch_fetched[PATCH_LOADS], filters_fetched[FILTER_LOADS];
Sums sums[DOWN * ACROSS];

// Takes the lowest digit, in this base, off a number.
uint next_digit(inout uint number, uint base) {
    uint whole = number;
    number = quotient(number, base);
    return whole - number * base;
}

// Returns false in a spare workgroup.
bool locate_tile() {
    split = group_index();
    first_n = next_digit(split, ceil_div(p.n, TILE_N)) * TILE_N;
    first_x = next_digit(split, ceil_div(p.output_size[2], FRAGMENT_M)) * FRAGMENT_M;
    first_y = next_digit(split, ceil_div(p.output_size[1], TILE_ROWS)) * TILE_ROWS;
    plane = next_digit(split, p.planes);
    uint image = plane, z = VOLUME ? next_digit(image, p.output_size[0]) : 0;
    first_plane = image * p.input_size[0];
    first_z = int(z) * STRIDE_Z - PADDING_Z;
    [[unroll]] for (uint i = 0; i < PATCH_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index(), pixel = index / PIXEL_CHUNKS;
        // A negative position wraps around to a huge one, and so counts as outside.
        uint y = first_y + pixel / PATCH_WIDTH - PADDING_Y, x = first_x + pixel % PATCH_WIDTH - PADDING_X;
        bool inside = all(lessThan(uvec3(y, x, pixel), uvec3(p.input_size[1], p.input_size[2], PATCH_PIXELS)));
        places[i] = inside ? (y * p.input_size[2] + x) * (CHANNELS / 8) + index % PIXEL_CHUNKS : OUTSIDE;
    }
    return split < p.splits;
}

void fetch_step(uint step) {
    uint z = VOLUME ? uint(first_z + int(step / STEPS_IN_PLANE) * DILATION_Z) : 0;
    uint start = (first_plane + z) * (p.input_size[1] * p.input_size[2] * (CHANNELS / 8));
    start += p.image_offset / 8 + step % STEPS_IN_PLANE * PIXEL_CHUNKS;
    [[unroll]] for (uint i = 0; i < PATCH_LOADS; i++) {
        bool inside = places[i] != OUTSIDE && (!VOLUME || z < p.input_size[0]);
        patch_fetched[i] = inside ? image_quads[start + places[i]] : uvec4(0);
    }
    // The results of filters beyond the last are never emitted.
    uint first = p.filters_offset / 8 + (step * p.n + first_n) * FILTER_CHUNKS, last = (p.n - first_n) * FILTER_CHUNKS - 1;
    [[unroll]] for (uint i = 0; i < FILTER_LOADS; i++) {
        filters_fetched[i] = filters_quads[first + min(i * GROUP_SIZE + invocation_index(), last)];
    }
}

void share_step() {
    [[unroll]] for (uint i = 0; i < PATCH_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index();
        if (has_turn(i, PATCH_PIXELS * PIXEL_CHUNKS)) tiles[index / PIXEL_CHUNKS * PIXEL_PITCH + index % PIXEL_CHUNKS] = patch_fetched[i];
    }
    [[unroll]] for (uint i = 0; i < FILTER_LOADS; i++) {
        uint index = i * GROUP_SIZE + invocation_index();
        if (has_turn(i, TILE_N * FILTER_CHUNKS)) tiles[PATCH_SIZE + index / FILTER_CHUNKS * FILTER_PITCH + index % FILTER_CHUNKS] = filters_fetched[i];
    }
}

// One column of taps. A row of the patch lies under several of them, and is loaded once.
void multiply_taps(uint x, uint chunk) {
    Left rows[DOWN + TAPS_Y - 1];
    [[unroll]] for (uint i = 0; i < DOWN + TAPS_Y - 1; i++) {
        coopMatLoad(rows[i], tiles, ((subgroup_m * DOWN + i) * PATCH_WIDTH + x) * PIXEL_PITCH + chunk, PIXEL_PITCH, ROW_MAJOR);
    }
    [[unroll]] for (uint y = 0; y < TAPS_Y; y++) {
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            Right weights;
            uint start = PATCH_SIZE + (subgroup_n * ACROSS + j) * FRAGMENT_N * FILTER_PITCH;
            coopMatLoad(weights, tiles, start + (y * TAPS_X + x) * PIXEL_CHUNKS + chunk, FILTER_PITCH, COLUMN_MAJOR);
            [[unroll]] for (uint i = 0; i < DOWN; i++) sums[i * ACROSS + j] = coopMatMulAdd(rows[i + y], weights, sums[i * ACROSS + j]);
        }
    }
}

// A fragment's layout is the driver's secret, so results find their places through shared memory.
void emit_row(uint row) {
    const uint TURNS = FRAGMENT_M * QUADS / SUBGROUP_SIZE, BATCH = SINK_WIDTH == 1 ? 1 : TURNS % 8 == 0 ? 8 : TURNS % 4 == 0 ? 4 : 1;
    uint scratch = gl_SubgroupID * FRAGMENT_M * SUMS_PITCH;
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        if (i != row) continue;
        [[unroll]] for (uint j = 0; j < ACROSS; j++) coopMatStore(sums[i * ACROSS + j], tiles, scratch + j * FRAGMENT_N / 4, SUMS_PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
    uint y = first_y + subgroup_m * DOWN + row, first_column = first_n + subgroup_n * QUADS * 4;
    if (y >= p.output_size[1]) return;
    uint first_pixel = ((split * p.planes + plane) * p.output_size[1] + y) * p.output_size[2] + first_x;
#define EMIT(x, quad) emit4(first_pixel + (x), first_column + (quad) * 4, p.n, uintBitsToFloat(tiles[scratch + (x) * SUMS_PITCH + (quad)]))
    // With no branch among them, the loads of a batch's chains overlap.
    if (BATCH > 1 && first_x + FRAGMENT_M <= p.output_size[2] && first_column + QUADS * 4 <= p.n) {
        [[dont_unroll]] for (uint turn = 0; turn < TURNS; turn += BATCH) {
            [[unroll]] for (uint i = 0; i < BATCH; i++) {
                uint index = (turn + i) * SUBGROUP_SIZE + gl_SubgroupInvocationID;
                EMIT(index / QUADS, index % QUADS);
            }
        }
        return;
    }
    [[dont_unroll]] for (uint index = gl_SubgroupInvocationID; index < FRAGMENT_M * QUADS; index += SUBGROUP_SIZE) {
        if (first_x + index / QUADS < p.output_size[2] && first_column + index % QUADS * 4 < p.n) EMIT(index / QUADS, index % QUADS);
    }
}

void run() {
    if (!locate_tile()) return;
    subgroup_n = gl_SubgroupID % SUBGROUPS_N;
    subgroup_m = gl_SubgroupID / SUBGROUPS_N;
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0);

    uint step = split * p.split_length, end = min(step + p.split_length, uint(SIZE_Z) * STEPS_IN_PLANE);
    fetch_step(step);
    [[dont_unroll]] do {
        barrier();
        share_step();
        barrier();
        fetch_step(min(++step, end - 1));  // with no branch: see step_back in gemm/tiles.glsl
        [[unroll]] for (uint chunk = 0; chunk < PIXEL_CHUNKS; chunk += FRAGMENT_K / 8) {
            [[unroll]] for (uint x = 0; x < TAPS_X; x++) multiply_taps(x, chunk);
        }
    } while (step < end);
    barrier();
    for (uint row = 0; row < DOWN; row++) emit_row(row);
}

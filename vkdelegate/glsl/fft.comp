#version 450
// Fourier transforms of rows that fit in shared memory, by Stockham's passes of mixed radix.
// A row's columns are real and imaginary parts in turn. A real row is taken for half as many points.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint rows;
    float scale;
    uint chain[30];
} p;

#include "chain/chain.glsl"

layout(constant_id = 0) const uint LENGTH = 8;
layout(constant_id = 1) const uint ROWS = 1;  // of a workgroup
layout(constant_id = 2) const uint RADICES = 8;  // four bits for each pass: 2, 4, 8 or an odd one
layout(constant_id = 3) const uint HELD = 8;  // the most points that an invocation has in a pass
layout(constant_id = 4) const bool INVERSE = false;  // done by conjugating before and after
layout(constant_id = 5) const bool FROM_REAL = false;
layout(constant_id = 6) const bool TO_REAL = false;
// Whether memory is contiguous from row to row rather than along a row.
layout(constant_id = 7) const bool INTERLEAVED_SOURCE = false;
layout(constant_id = 8) const bool INTERLEAVED_SINK = false;
// Whether loading, and storing, make a pass of radix 4 on their way. RADICES lacks those.
layout(constant_id = 9) const bool LOADS_IN_PASS = false;
layout(constant_id = 10) const bool STORES_IN_PASS = false;

const uint PITCH = LENGTH + LENGTH / 16 + 3 | 1;
shared vec2 points[ROWS * PITCH];
vec2 held[HELD];

uint place(uint row, uint index) { return row * PITCH + index + index / 16; }  // gaps avoid bank conflicts

vec2 times(vec2 a, vec2 b) { return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
vec2 times_minus_i(vec2 a) { return vec2(a.y, -a.x); }
vec2 conjugate(vec2 a) { return vec2(a.x, -a.y); }

// exp(-2πi k / n). Whole quarter turns come off as integers, so the error is that of a small angle.
vec2 root(uint k, uint n) {
    uint quarters = uint(k * (4.0 / n) + 0.5);
    float x = int(4 * k - quarters * n) * (PI / 2 / n), z = x * x;
    float sine = x + x * z * (-0.166666546 + z * (0.00833216087 - z * 0.000195152959));
    float cosine = 1 + z * (-0.5 + z * (0.0416666457 + z * (-0.00138873163 + z * 0.0000244331571)));
    vec2 pair = (quarters & 1) == 0 ? vec2(cosine, -sine) : vec2(-sine, -cosine);
    return (quarters & 2) == 0 ? pair : -pair;
}

// Goes between the spectrum of a real row and that of its samples taken in pairs, but for a factor.
vec2 untangled(uint row, uint k) {
    uint wrap = FROM_REAL ? LENGTH : ~0u;
    vec2 own = points[place(row, k == wrap ? 0 : k)];
    vec2 mirrored = conjugate(points[place(row, LENGTH - k == wrap ? 0 : LENGTH - k)]);
    if (TO_REAL && k == 0) own.y = mirrored.y = 0;
    return own + mirrored + times_minus_i(times(root(k, 2 * LENGTH), own - mirrored));
}

void transform2(uint a, uint b) {
    vec2 difference = held[a] - held[b];
    held[a] += held[b];
    held[b] = difference;
}

// Leaves the results in the order 0, 2, 1, 3.
void transform4(uint first) {
    transform2(first, first + 2);
    transform2(first + 1, first + 3);
    held[first + 3] = times_minus_i(held[first + 3]);
    transform2(first, first + 1);
    transform2(first + 2, first + 3);
}

// Transforms `radix` held points, and stores the results `step` apart.
void butterfly(uint first, uint radix, uint row, uint start, uint step) {
    if (radix % 2 == 0) {
        if (radix == 8) {
            [[unroll]] for (uint i = 0; i < 4; i++) transform2(first + i, first + i + 4);
            held[first + 5] = (held[first + 5] + times_minus_i(held[first + 5])) * sqrt(0.5);
            held[first + 6] = times_minus_i(held[first + 6]);
            held[first + 7] = (times_minus_i(held[first + 7]) - held[first + 7]) * sqrt(0.5);
            transform4(first + 4);
        }
        if (radix == 2) transform2(first, first + 1);
        else transform4(first);
        [[unroll]] for (uint i = 0; i < radix; i++) {
            uint reversed = (i % 2 * 4 + (i & 2) + i / 4) * radix / 8;
            points[place(row, start + reversed * step)] = held[first + i];
        }
        return;
    }
    vec2 total = held[first];
    [[unroll]] for (uint i = 1; i <= radix / 2; i++) {
        transform2(first + i, first + radix - i);
        total += held[first + i];
    }
    points[place(row, start)] = total;
    [[unroll]] for (uint k = 1; k <= radix / 2; k++) {
        vec2 even = held[first], odd = vec2(0);
        [[unroll]] for (uint i = 1; i <= radix / 2; i++) {
            vec2 factor = root(i * k % radix, radix);
            even += factor.x * held[first + i];
            odd += factor.y * held[first + radix - i];
        }
        points[place(row, start + k * step)] = even - times_minus_i(odd);
        points[place(row, start + (radix - k) * step)] = even + times_minus_i(odd);
    }
}

// Multiplies the held points by the powers of a root. None is more than two products from a true one.
void twiddle(uint first, uint radix, uint k, uint n) {
    vec2 once = root(k, n), twice = root(2 * k, n), fours = vec2(1, 0);
    [[unroll]] for (uint i = 1; i < radix; i++) {
        if (i % 4 == 0) fours = root(i * k, n);
        vec2 rest = i % 4 == 1 ? once : i % 4 == 2 ? twice : times(once, twice);
        held[first + i] = times(held[first + i], i % 4 == 0 ? fours : i < 4 ? rest : times(fours, rest));
    }
}

// Joins transforms of length `done` into ones `radix` times as long, and gives that length.
uint pass(uint radix, uint done) {
    if (radix == 0) return done;
    uint across = LENGTH / radix, count = ROWS * across, turns = ceil_div(count, GROUP_SIZE);
    [[unroll]] for (uint turn = 0; turn < turns; turn++) {
        uint item = turn * GROUP_SIZE + invocation_index(), row = item / across, column = item % across;
        if (!has_turn(turn, count)) continue;
        [[unroll]] for (uint i = 0; i < radix; i++) {
            uint index = column + i * across;
            held[turn * radix + i] = TO_REAL && done == 1 ? untangled(row, index) : points[place(row, index)];
        }
    }
    barrier();
    [[unroll]] for (uint turn = 0; turn < turns; turn++) {
        uint item = turn * GROUP_SIZE + invocation_index(), column = item % across, k = column % done;
        if (!has_turn(turn, count)) continue;
        if (done > 1) twiddle(turn * radix, radix, k, done * radix);
        butterfly(turn * radix, radix, item / across, (column - k) * radix + k, done);
    }
    barrier();
    return done * radix;
}

// The row, and the first of the two points, that an invocation moves on this turn.
uvec2 share(uint turn, uint quads, bool is_interleaved) {
    uint item = turn * GROUP_SIZE + invocation_index();
    item = has_turn(turn, ROWS * quads) ? item : 0;
    return is_interleaved ? uvec2(item % ROWS, item / ROWS * 2) : uvec2(item / quads, item % quads * 2);
}

const vec4 SIGNS = vec4(1, -1, 1, -1);

void emit_points(uint row, uint first, vec4 values) {
    emit4(row, 2 * first, 2 * (LENGTH + uint(FROM_REAL)), values * (INVERSE ? SIGNS * p.scale : vec4(p.scale)));
}

void load(uint first_row) {
    uint count = LENGTH + uint(TO_REAL), quads = ceil_div(count, 2);
    [[unroll]] for (uint turn = 0; turn < ceil_div(ROWS * quads, GROUP_SIZE); turn++) {
        uvec2 at = share(turn, quads, INTERLEAVED_SOURCE);
        vec4 values = fetch4(min(first_row + at.x, p.rows - 1), 2 * at.y, 2 * count, 0);
        if (INVERSE) values *= SIGNS;
        if (!has_turn(turn, ROWS * quads)) continue;
        points[place(at.x, at.y)] = values.xy;
        points[place(at.x, at.y) + 1] = values.zw;
    }
    barrier();
}

void store(uint first_row) {
    uint quads = ceil_div(LENGTH + uint(FROM_REAL), 2);
    [[unroll]] for (uint turn = 0; turn < ceil_div(ROWS * quads, GROUP_SIZE); turn++) {
        uvec2 at = share(turn, quads, INTERLEAVED_SINK);
        if (!has_turn(turn, ROWS * quads) || first_row + at.x >= p.rows) continue;
        vec4 values = FROM_REAL
            ? 0.5 * vec4(untangled(at.x, at.y), untangled(at.x, min(at.y + 1, LENGTH)))
            : vec4(points[place(at.x, at.y)], points[place(at.x, at.y) + 1]);
        emit_points(first_row + at.x, at.y, values);
    }
}

// Here and below, an invocation takes two neighbours from each quarter of a row.
void load_in_pass(uint first_row) {
    [[unroll]] for (uint turn = 0; turn < ceil_div(ROWS * LENGTH / 8, GROUP_SIZE); turn++) {
        uvec2 at = share(turn, LENGTH / 8, false);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            vec4 values = fetch4(min(first_row + at.x, p.rows - 1), 2 * at.y + i * LENGTH / 2, 2 * LENGTH, 0);
            if (INVERSE) values *= SIGNS;
            held[i] = values.xy;
            held[i + 4] = values.zw;
        }
        if (!has_turn(turn, ROWS * LENGTH / 8)) continue;
        [[unroll]] for (uint first = 0; first < 8; first += 4) {
            transform4(first);
            [[unroll]] for (uint i = 0; i < 4; i++) points[place(at.x, 4 * at.y) + first + i % 2 * 2 + i / 2] = held[first + i];
        }
    }
    barrier();
}

void store_in_pass(uint first_row) {
    [[unroll]] for (uint turn = 0; turn < ceil_div(ROWS * LENGTH / 8, GROUP_SIZE); turn++) {
        uvec2 at = share(turn, LENGTH / 8, false);
        if (!has_turn(turn, ROWS * LENGTH / 8) || first_row + at.x >= p.rows) continue;
        [[unroll]] for (uint side = 0; side < 2; side++) {
            [[unroll]] for (uint i = 0; i < 4; i++) held[4 * side + i] = points[place(at.x, at.y + i * LENGTH / 4) + side];
            twiddle(4 * side, 4, at.y + side, LENGTH);
            transform4(4 * side);
        }
        [[unroll]] for (uint i = 0; i < 4; i++) {
            emit_points(first_row + at.x, at.y + (i % 2 * 2 + i / 2) * LENGTH / 4, vec4(held[i], held[i + 4]));
        }
    }
}

void run() {
    uint first_row = group_index() * ROWS;
    if (first_row >= p.rows) return;
    if (LOADS_IN_PASS) load_in_pass(first_row);
    else load(first_row);
    // A loop around barriers might not be unrolled, and `held` would then leave the registers.
    uint done = pass(RADICES & 15, LOADS_IN_PASS ? 4 : 1);
    done = pass(RADICES >> 4 & 15, done);
    done = pass(RADICES >> 8 & 15, done);
    done = pass(RADICES >> 12 & 15, done);
    done = pass(RADICES >> 16 & 15, done);
    pass(RADICES >> 20 & 15, done);
    if (STORES_IN_PASS) store_in_pass(first_row);
    else store(first_row);
}

// Random bits that depend only on a seed, the number of a draw, and a place within that draw.

// Philox 4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
uvec4 philox(Long seed, Long draw, Long place) {
    uvec4 words = uvec4(place, draw);
    [[unroll]] for (uint turn = 0; turn < 10; turn++, seed += Long(0x9E3779B9u, 0xBB67AE85u)) {
        uvec2 high, low;
        umulExtended(words.zx, uvec2(0xCD9E8D57u, 0xD2511F53u), high, low);
        words = uvec4(high ^ words.yw ^ seed, low).xzyw;
    }
    return words;
}

Long long_random_bits(Long seed, Long draw, Long place) { return philox(seed, draw, place).xy; }

// The top of the product of 128 random bits and `count`, which is unsigned. That has no bias to speak of.
Long long_random_below(Long seed, Long draw, Long place, Long count) {
    uvec4 words = philox(seed, draw, place);
    Long top = Long(0);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec2 high, low;
        umulExtended(uvec2(words[i]), count, high, low);
        uint carried = long_add(Long(low.x, high.x), Long(top.x, 0)).y;
        top = long_add(long_add(Long(low.y, high.y), Long(top.y, 0)), Long(carried, 0));
    }
    return top;
}

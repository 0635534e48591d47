// Finds a position in a histogram whose bins are laid end to end. The whole workgroup takes part.

// The digits of a cut's key that are known, and its position among the tokens that start with them.
struct Cut { uint key; Long within; };
struct Place { uint bin; Long within; };
struct Sums { Long before, total; };

uint shift_of(uint pass) { return 24 - pass % DIGITS * 8; }
uint bin_pair(uint pass, uint copy, uint bin) { return HISTOGRAMS / 2 + (pass * COPIES + copy) * BINS + bin; }
bool is_within(Long position, Long amount) { return !is_negative(position) && is_less(position, amount); }

// A bin holds the low 24 bits apart from the others. All workgroups can add to both with no carry.
uvec2 limbs_of(Long amount) { return uvec2(amount.x & 0xFFFFFFu, amount.y << 8 | amount.x >> 24); }

Long read_bin(uint pass, uint bin) {
    uvec2 limbs = uvec2(0);
    [[unroll]] for (uint copy = 0; copy < COPIES; copy++) limbs += work_pairs[bin_pair(pass, copy, bin)];
    return long_add(Long(limbs.x, 0), Long(limbs.y << 24, limbs.y >> 8));
}

Cut stored_cut(uint pass) {
    uvec4 words = work_quads[CUTS / 4 + pass];
    return Cut(words.x, words.zw);
}

const uint ROW = 16, ROWS = GROUP_SIZE / ROW;
shared Long amounts[GROUP_SIZE], row_totals[ROWS];
shared Place found;

// The sum of what earlier invocations give, and of what all do.
Sums scan(Long own) {
    uint row = invocation_index() / ROW, column = invocation_index() % ROW;
    Sums sums = Sums(Long(0), Long(0));
    amounts[invocation_index()] = own;
    barrier();
    [[unroll]] for (uint i = 0; i < ROW - 1; i++) {
        Long amount = amounts[row * ROW + i];
        sums.before = long_add(sums.before, i < column ? amount : Long(0));
    }
    if (column == ROW - 1) row_totals[row] = long_add(sums.before, own);
    barrier();
    Long earlier_rows = Long(0);
    [[unroll]] for (uint i = 0; i < ROWS; i++) {
        earlier_rows = i == row ? sums.total : earlier_rows;
        sums.total = long_add(sums.total, row_totals[i]);
    }
    return Sums(long_add(sums.before, earlier_rows), sums.total);
}

Long bins[BINS_EACH], before_bins;

// Prepares for `locate`, and gives the total.
Long read_histogram(uint pass) {
    Long own = Long(0);
    [[unroll]] for (uint i = 0; i < BINS_EACH; i++) {
        bins[i] = read_bin(pass, invocation_index() * BINS_EACH + i);
        own = long_add(own, bins[i]);
    }
    if (invocation_index() == 0) found = Place(0, Long(0));  // without a finite peak, all may be empty
    Sums sums = scan(own);
    before_bins = sums.before;
    return sums.total;
}

Place locate(Long position) {
    Long rest = long_subtract(position, before_bins);
    [[unroll]] for (uint i = 0; i < BINS_EACH; i++) {
        if (is_within(rest, bins[i])) found = Place(invocation_index() * BINS_EACH + i, rest);
        rest = long_subtract(rest, bins[i]);
    }
    barrier();
    return found;
}

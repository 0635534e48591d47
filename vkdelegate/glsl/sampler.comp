#version 450
// Draws a token from a row of logits, without sorting them.
//
// Imagine the tokens in a line, the likeliest first. Top-k cuts it at a count, and top-p at a mass.
// Each cut is found a byte of its key at a time: a pass tallies the next byte of the keys that are
// still in question, and the following pass looks the cut up in that histogram. Masses are integers,
// so their sums do not depend on the order of the atomics.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint tokens, pass_number;
    uint logits_offset, seen_offset;
    uint chain[28];
} p;

INPUT(0, logits)
INPUT(1, seen)
#ifdef DRAW
INPUT(2, work)
#else
OUTPUT(2, work)
#endif
#pragma variant DRAW

#include "chain/chain.glsl"

// Passes 0 to 3 count, 4 to 7 weigh, and 8 sums up what is kept. The variant DRAW comes last.
const uint COUNT = 0, WEIGH = 1, SUM = 2, DIGITS = 4, SUM_PASS = 2 * DIGITS;
layout(constant_id = 0) const uint STAGE = COUNT;
layout(constant_id = 1) const uint TOKENS_EACH = 4;

// The words of `work`, as kernels/sampler.py lays them out. All but the settings start as zeros.
const uint SHARPNESS = 0, TOP_K = 1, TOP_P = 2, LEAST_EXPONENT = 3, PENALTY = 4, UNIFORM = 5;
const uint PEAK = 8, KTH_KEY = 9, EXCESS = 10, CUTS = 16, HISTOGRAMS = 64;
const uint BINS = 256, BINS_EACH = BINS / GROUP_SIZE;
const uint COPIES = 4;  // of each histogram, since atomics on one cache line take turns
const uint TIE_BINS = BINS / 2;  // the last histogram has two bins for each workgroup

float setting(uint word) { return uintBitsToFloat(work_words[word]); }
bool has_top_k() { return work_words[TOP_K] - 1 < p.tokens - 1; }
bool has_top_p() { return work_words[TOP_P] != ~0u; }

// Keys rise as scores fall. NaN comes first, so that it is noticed, and a missing token last.
const uint PLUS_INFINITY_KEY = 0x007FFFFFu, MINUS_INFINITY_KEY = 0xFF800000u, NO_KEY = ~0u;

uint flip(uint bits) { return bits < 0x80000000u ? 0x7FFFFFFFu - bits : bits; }
float score_of(uint key) { return uintBitsToFloat(flip(key)); }
uint peak_key() { return ~work_words[PEAK]; }

uint key_of(float logit, bool is_seen) {
    float penalty = setting(PENALTY);
    precise float penalized = clamp(logit < 0 ? logit * penalty : logit / penalty, -LARGEST, LARGEST);
    uint bits = floatBitsToUint(is_seen && !is_infinite(logit) ? penalized : logit);
    return is_nan(logit) ? 0 : flip(bits == 0x80000000u ? 0 : bits);
}

uint keys[TOKENS_EACH];

uint first_token(uint group) { return (group * GROUP_SIZE + invocation_index()) * TOKENS_EACH; }

void load_keys(uint group) {
    [[unroll]] for (uint i = 0; i < TOKENS_EACH; i++) {
        uint token = first_token(group) + i, inside = min(token, p.tokens - 1);
        uint key = key_of(logits_load(p.logits_offset + inside), seen_load_long(p.seen_offset + inside).x != 0);
        keys[i] = token == inside ? key : NO_KEY;
    }
}

// The binary logarithm of a token's probability over the likeliest one's.
float exponent_of(uint key, uint peak) {
    precise float exponent = max(score_of(key) - score_of(peak), -LARGEST) * setting(SHARPNESS);
    return max(exponent, -64);
}

// The likeliest token weighs 2^31.
uint mass_of(uint key, uint peak) {
    precise float mass = exp2(exponent_of(key, peak)) * 2147483648.0 + 0.5;
    return key < MINUS_INFINITY_KEY ? uint(mass) : 0;
}

// Of a token that is before the cut, or of one that ties with it; otherwise 0.
uint kept_mass(uint key, uint peak, uint cut, bool ties) {
    bool is_kept = (ties ? key == cut : key < cut) && exponent_of(key, peak) >= setting(LEAST_EXPONENT);
    return is_kept ? mass_of(key, peak) : 0;
}

Long kept_total(uint peak, uint cut, bool ties) {
    Long total = Long(0);
    [[unroll]] for (uint i = 0; i < TOKENS_EACH; i++) total = long_add(total, Long(kept_mass(keys[i], peak, cut, ties), 0));
    return total;
}

// `fraction` counts in units of 2^-32.
Long part_of(Long whole, uint fraction) {
    uint high, low;
    umulExtended(whole.x, fraction, high, low);
    return long_add(long_multiply(Long(whole.y, 0), Long(fraction, 0)), Long(high, 0));
}

#include "sampler/search.glsl"

#ifdef DRAW

shared int drawn;

void run() {
    if (invocation_index() == 0) drawn = -1;
    uint peak = peak_key(), cut = stored_cut(SUM_PASS).key, fraction = work_words[UNIFORM];
    Long excess = work_pairs[EXCESS / 2];
    if (peak > PLUS_INFINITY_KEY && peak < MINUS_INFINITY_KEY) {
        // Ties come last, by their tokens' order, so those that top-p leaves out are at the very end.
        Place place = locate(part_of(long_subtract(read_histogram(SUM_PASS), excess), fraction));
        uint group = place.bin % TIE_BINS;
        bool ties = place.bin >= TIE_BINS;
        load_keys(group);
        Long rest = long_subtract(place.within, scan(kept_total(peak, cut, ties)).before);
        [[unroll]] for (uint i = 0; i < TOKENS_EACH; i++) {
            Long mass = Long(kept_mass(keys[i], peak, cut, ties), 0);
            if (is_within(rest, mass)) drawn = int(first_token(group) + i);
            rest = long_subtract(rest, mass);
        }
    }
    barrier();
    if (invocation_index() == 0) emit_long(0, 0, long_of(drawn));
}

#else

shared uint tallies[2 * BINS];
shared uint group_peak;

bool is_leader() { return group_index() == 0 && invocation_index() == 0; }

// Adds up the next digit of the keys that start like `cut`, and are no worse than `worst`.
void tally(uint cut, uint worst, uint peak) {
    uint shift = shift_of(p.pass_number), settled = ~0xFFu << shift;
    [[unroll]] for (uint i = 0; i < 2 * BINS_EACH; i++) tallies[i * GROUP_SIZE + invocation_index()] = 0;
    barrier();
    [[unroll]] for (uint i = 0; i < TOKENS_EACH; i++) {
        uint amount = STAGE == COUNT ? 1 : mass_of(keys[i], peak), at = 2 * (keys[i] >> shift & 0xFFu);
        if ((keys[i] & settled) != cut || keys[i] > worst || amount == 0) continue;
        if (atomicAdd(tallies[at], amount) > ~amount) atomicAdd(tallies[at + 1], 1u);  // the carry
    }
    barrier();
    [[unroll]] for (uint i = 0; i < 2 * BINS_EACH; i++) {
        uint word = i * GROUP_SIZE + invocation_index(), bin = word / 2;
        uint limb = limbs_of(Long(tallies[2 * bin], tallies[2 * bin + 1]))[word % 2];
        if (limb != 0) atomicAdd(work_words[2 * bin_pair(p.pass_number, group_index() % COPIES, 0) + word], limb);
    }
}

void store_cut(Cut cut) {
    if (is_leader()) work_quads[CUTS / 4 + p.pass_number] = uvec4(cut.key, 0, cut.within);
}

// The cut, with the digit that the pass before this one has tallied. Every workgroup works it out.
Cut next_cut() {
    uint pass = p.pass_number - 1;
    Cut cut = stored_cut(pass);
    Long total = read_histogram(pass);
    if (pass == 0) cut.within = Long(work_words[TOP_K] - 1, 0);
    if (pass == DIGITS) cut.within = part_of(total, work_words[TOP_P]);
    Place place = locate(cut.within);
    return Cut(cut.key | place.bin << shift_of(pass), place.within);
}

void find_peak() {
    if (invocation_index() == 0) group_peak = 0;
    barrier();
    uint best = NO_KEY;
    [[unroll]] for (uint i = 0; i < TOKENS_EACH; i++) best = min(best, keys[i]);
    atomicMax(group_peak, ~best);
    barrier();
    if (invocation_index() == 0) atomicMax(work_words[PEAK], group_peak);
}

void narrow() {
    bool is_first = p.pass_number % DIGITS == 0, is_wanted = STAGE == COUNT ? has_top_k() : has_top_p();
    if (!is_first && !is_wanted) return;
    load_keys(group_index());
    uint worst = STAGE == WEIGH && !is_first ? work_words[KTH_KEY] : NO_KEY;
    uint peak = STAGE == WEIGH ? peak_key() : 0;
    Cut cut = Cut(0, Long(0));
    if (!is_first || (STAGE == WEIGH && has_top_k())) cut = next_cut();
    if (!is_first) {
        store_cut(cut);
    } else if (STAGE == COUNT) {
        find_peak();
    } else {
        if (has_top_k()) worst = cut.key;
        if (is_leader()) work_words[KTH_KEY] = worst;
    }
    if (is_wanted) tally(is_first ? 0 : cut.key, worst, peak);
}

void sum() {
    load_keys(group_index());
    uint peak = peak_key();
    Cut cut = Cut(work_words[KTH_KEY], Long(0));
    if (has_top_p()) {
        cut = next_cut();
        // Top-k keeps every token that ties with its last, but top-p only as many as it needs.
        Long mass = Long(kept_mass(cut.key, peak, cut.key, true), 0);
        if (is_leader() && mass.x != 0) {
            Long needed = long_multiply(long_add(long_floor_divide(cut.within, mass), Long(1, 0)), mass);
            work_pairs[EXCESS / 2] = long_subtract(read_bin(p.pass_number - 1, cut.key & 0xFFu), needed);
        }
    }
    store_cut(cut);
    Long before = scan(kept_total(peak, cut.key, false)).total, ties = scan(kept_total(peak, cut.key, true)).total;
    if (invocation_index() == 0 && first_token(group_index()) < p.tokens) {
        work_pairs[bin_pair(p.pass_number, 0, group_index())] = limbs_of(before);
        work_pairs[bin_pair(p.pass_number, 0, TIE_BINS + group_index())] = limbs_of(ties);
    }
}

void run() {
    if (STAGE == SUM) sum();
    else narrow();
}

#endif

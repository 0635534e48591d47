// Arithmetic on fragments of sums: element by element, and along their rows.

// Elements are touched only in these. In a loop over an array, the array would leave the registers.
Sums maximum(Sums a, Sums b) {
    [[unroll]] for (int e = 0; e < a.length(); e++) a[e] = max(a[e], b[e]);
    return a;
}

Sums scores_of(Sums products) {
    if (CAP_BITS == 0) return products * score_of(1);
    [[unroll]] for (int e = 0; e < products.length(); e++) products[e] = score_of(products[e]);
    return products;
}

Sums biased_scores(Sums scores, Sums bias) {
    if (!CAUSAL) return scores + bias;
    [[unroll]] for (int e = 0; e < scores.length(); e++) scores[e] = biased(scores[e], bias[e]);
    return scores;
}

Sums power_of_two(Sums exponents) {
    [[unroll]] for (int e = 0; e < exponents.length(); e++) exponents[e] = exp2(exponents[e]);
    return exponents;
}

Sums inverse_totals(Sums totals) {
    [[unroll]] for (int e = 0; e < totals.length(); e++) totals[e] = inverse_total(totals[e]);
    return totals;
}

// Not by `max`, in which one row's NaN could hide all the other rows.
bool any_above(Sums values, float limit) {
    bool found = false;
    [[unroll]] for (int e = 0; e < values.length(); e++) found = any(bvec2(found, values[e] > limit));
    return found;
}

// `reduce_rows` gives each element of these the sum or the maximum of its row.
Sums rows[DOWN];
const uint SUM = 0, MAXIMUM = 1;

#ifdef CONVERSIONS

float sum_of(const in float a, const in float b) { return a + b; }
float maximum_of(const in float a, const in float b) { return max(a, b); }

void reduce_rows(uint reduction) {
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        Sums given = rows[i], reduced;
        if (reduction == SUM) coopMatReduceNV(reduced, given, gl_CooperativeMatrixReduceRowNV, sum_of);
        else coopMatReduceNV(reduced, given, gl_CooperativeMatrixReduceRowNV, maximum_of);
        rows[i] = reduced;
    }
}

#else  // through the scratch area, where an invocation takes each row

vec4 combined(uint reduction, vec4 a, vec4 b) { return reduction == SUM ? a + b : max(a, b); }

void reduce_row(uint reduction, uint start) {
    vec4 whole = uintBitsToFloat(tiles[start]);
    [[unroll]] for (uint quad = 1; quad < FRAGMENT_N / 4; quad++) whole = combined(reduction, whole, uintBitsToFloat(tiles[start + quad]));
    whole = combined(reduction, whole, whole.yxwz);
    whole = combined(reduction, whole, whole.zwxy);
    [[unroll]] for (uint quad = 0; quad < FRAGMENT_N / 4; quad++) tiles[start + quad] = floatBitsToUint(whole);
}

void reduce_rows(uint reduction) {
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++) coopMatStore(rows[i], tiles, scratch_at(i, 0), PITCH, ROW_MAJOR);
    subgroupBarrier();
    [[unroll]] for (uint first = 0; first < OWN_QUERIES; first += SUBGROUP_SIZE) {
        uint row = first + gl_SubgroupInvocationID;
        if (row < OWN_QUERIES) reduce_row(reduction, scratch + row * PITCH);
    }
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++) coopMatLoad(rows[i], tiles, scratch_at(i, 0), PITCH, ROW_MAJOR);
}

#endif

// From the product of a query and a key to its score, in units of log 2.

// The bits of the float that no score exceeds. 0 is no cap.
layout(constant_id = 20) const uint CAP_BITS = 0;

float score_of(float product) {
    if (CAP_BITS == 0) return product * (p.scale * LOG2_E);
    float cap = uintBitsToFloat(CAP_BITS);
    return float_tanh(product * (p.scale / cap)) * (cap * LOG2_E);
}

// For a sink or a bias, which may be minus infinity.
float in_log2(float logit) { return is_below(logit, -1e30) ? -1e30 : logit * LOG2_E; }

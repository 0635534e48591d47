// A team is the invocations that share one row's work. A workgroup holds one or more.
// The includer first defines the type `Partial` and a commutative `combine` on it.

layout(constant_id = 80) const uint TEAM_SIZE = 32;
// Neighbouring invocations serve different teams, for data that is contiguous across rows.
layout(constant_id = 81) const bool INTERLEAVED = false;
const uint TEAMS = GROUP_SIZE / TEAM_SIZE;

shared Partial partials[GROUP_SIZE];

uint team_member() { return INTERLEAVED ? invocation_index() / TEAMS : invocation_index() % TEAM_SIZE; }

uint team_index() {
    return group_index() * TEAMS + (INTERLEAVED ? invocation_index() % TEAMS : invocation_index() / TEAM_SIZE);
}

// Gives every member the team's total. The whole workgroup must call it.
Partial team_reduce(Partial value) {
    const uint nearest = INTERLEAVED ? TEAMS : 1, span = nearest * TEAM_SIZE;
#ifdef SUBGROUPS
    [[unroll]] for (uint distance = nearest; distance < min(span, SUBGROUP_SIZE); distance *= 2) {
        value = combine(value, subgroupShuffleXor(value, distance));
    }
#endif
    [[unroll]] for (uint distance = max(nearest, SUBGROUP_SIZE); distance < span; distance *= 8) {
        uint count = min(8, span / distance), first = invocation_index() & ~(distance * (count - 1));
        barrier();
        partials[invocation_index()] = value;
        barrier();
        value = partials[first];
        for (uint i = 1; i < count; i++) value = combine(value, partials[first + i * distance]);
    }
    return value;
}

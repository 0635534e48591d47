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

const uint NEAREST_MEMBER = INTERLEAVED ? TEAMS : 1, TEAM_SPAN = NEAREST_MEMBER * TEAM_SIZE;
const uint RADIX = 16;

// Combines the values of up to RADIX members that lie `distance` invocations apart.
Partial exchange(Partial value, uint distance) {
    if (distance >= TEAM_SPAN) return value;
    uint count = min(RADIX, TEAM_SPAN / distance), first = invocation_index() & ~(distance * (count - 1));
    barrier();
    partials[invocation_index()] = value;
    barrier();
    value = partials[first];
    [[unroll]] for (uint i = 1; i < count; i++) value = combine(value, partials[first + i * distance]);
    return value;
}

// Gives every member the team's total. The whole workgroup must call it.
Partial team_reduce(Partial value) {
#ifdef SUBGROUPS
    [[unroll]] for (uint distance = NEAREST_MEMBER; distance < min(TEAM_SPAN, SUBGROUP_SIZE); distance *= 2) {
        value = combine(value, subgroupShuffleXor(value, distance));
    }
#endif
    const uint distance = NEAREST_MEMBER > SUBGROUP_SIZE ? NEAREST_MEMBER : SUBGROUP_SIZE;
    return exchange(exchange(exchange(value, distance), distance * RADIX), distance * RADIX * RADIX);
}

#version 450
// For each box, a bit for each earlier box of its group that overlaps it too much. Boxes go in blocks of 32:
// `bits` is [block, earlier block, box], for the blocks from `first_block` on. What lies beyond `count` is left out.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint first_block, end_block;
    float threshold;
    uint boxes_offset, groups_offset, count_offset, bits_offset;
    uint chain[25];
} p;

INPUT(0, boxes)
INPUT(1, groups)
INPUT(2, count)
OUTPUT(3, bits)

#include "chain/chain.glsl"

// Each step is rounded as on a CPU, since boxes on a grid often meet the threshold exactly.
bool overlaps(vec4 a, vec4 b) {
    precise vec2 sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), 0);
    precise float both = sides.x * sides.y;
    precise float either = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - both;
    if (either == 0 || is_nan(either)) return false;
    return (both == 0 ? 0 : float_true_divide(both, either)) > p.threshold;
}

void run() {
    uint index = group_index() * GROUP_SIZE + invocation_index();
    uint block = p.first_block + index / 32 / p.end_block, earlier = index / 32 % p.end_block;
    uint own = block * 32 + index % 32;
    if (earlier > block || block >= p.end_block || own >= count_load_long(p.count_offset).x) return;
    vec4 box = boxes_load4(p.boxes_offset + own * 4);
    Long group = groups_load_long(p.groups_offset + own);
    uint found = 0;
    for (uint other = earlier * 32; other < min(earlier * 32 + 32, own); other++) {
        bool is_rival = groups_load_long(p.groups_offset + other) == group;
        found |= uint(overlaps(boxes_load4(p.boxes_offset + other * 4), box) && is_rival) << other % 32;
    }
    bits_words[p.bits_offset + index] = found;
}

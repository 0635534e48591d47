#version 450
// One workgroup walks the blocks of box_overlaps.comp in order, and keeps each box that no kept one overlaps.
// `kept` holds how many there are so far, and then a word of bits for each block. `places` lists them.
#include "lib/common.glsl"

layout(push_constant) uniform Parameters {
    uint first_block, end_block;
    uint bits_offset, count_offset, kept_offset, places_offset;
    uint chain[26];
} p;

INPUT(0, bits)
INPUT(1, count)
OUTPUT(2, kept)
OUTPUT(3, places)

#include "chain/chain.glsl"

layout(constant_id = 0) const uint BLOCKS = 512;

shared uint kept_here[BLOCKS];
shared uint within[32];  // each box's rivals in its own block
shared uint beaten;  // by a box of an earlier block

uint kept_in(uint block) {
    return block < p.first_block ? kept_words[p.kept_offset + 1 + block] : kept_here[block - p.first_block];
}

void run() {
    if (group_index() != 0) return;
    uint self = invocation_index(), box = self % 32;
    uint count = min(count_load_long(p.count_offset).x, p.end_block * 32);
    uint total = p.first_block == 0 ? 0 : kept_words[p.kept_offset];
    if (self == 0) beaten = 0;
    barrier();
    for (uint block = p.first_block; block * 32 < count; block++) {
        uint row = p.bits_offset + (block - p.first_block) * p.end_block * 32 + box;
        bool is_box = block * 32 + box < count;
        uint own = is_box && self < 32 ? bits_words[row + block * 32] : 0, rivals = 0;
        for (uint earlier = self / 32; earlier < block; earlier += GROUP_SIZE / 32) {
            rivals |= bits_words[row + earlier * 32] & kept_in(earlier);
        }
        if (self < 32) within[box] = own;
        if (rivals != 0 || !is_box) atomicOr(beaten, 1u << box);
        barrier();
        if (self == 0) {
            uint word = ~beaten;
            [[unroll]] for (uint i = 1; i < 32; i++) word &= ~(uint((within[i] & word) != 0) << i);
            kept_here[block - p.first_block] = kept_words[p.kept_offset + 1 + block] = word;
            beaten = 0;
        }
        barrier();
        uint word = kept_here[block - p.first_block];
        if (self < 32 && (word >> box & 1) != 0) {
            places_words[p.places_offset + total + bitCount(word & (1u << box) - 1)] = block * 32 + box;
        }
        total += bitCount(word);
    }
    if (self == 0) kept_words[p.kept_offset] = total;
}

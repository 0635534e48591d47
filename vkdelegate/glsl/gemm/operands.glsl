// The parameters of a matrix product. Strides are for the outer batch, the inner batch and the row.

layout(push_constant) uniform Parameters {
    uint m, n, k, split_length, batches, inner_batches;
    uint a_offset, a_strides[3];
    uint b_offset, b_strides[3];
    uint input_size[3], output_size[3];
    uint chain[12];
} p;

// The source is then [inner batch] by 1, and says which of B's matrices each batch takes.
layout(constant_id = 22) const bool CHOOSES = false;

INPUT(0, a)
INPUT(1, b)

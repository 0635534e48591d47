// An invocation's row and column in a grid that is `columns` wide and has an even number of rows.
// Each four neighbours form a square, since NVIDIA's shared memory serves such reads faster.
uvec2 grid_place(uint columns) {
    uint index = invocation_index();
    return uvec2(index / (2 * columns) * 2 + index % 2, index / 2 % columns);
}

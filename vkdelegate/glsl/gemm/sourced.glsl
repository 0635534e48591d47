// A as the source gives it. Its strides put rows a power of two apart, so an address says which.

layout(constant_id = 20) const uint ROW_CHUNK_BITS = 0;

vec4 fetch4(uint row, uint column, uint columns, float padding);

Chunk a_chunk(uint index) {
    uint row = index >> ROW_CHUNK_BITS, column = (index - (row << ROW_CHUNK_BITS)) * CHUNK;
    vec4 quads[2] = {fetch4(row, column, column + CHUNK, 0), fetch4(row, column + 4, column + CHUNK, 0)};
    Chunk halves;
    [[unroll]] for (uint i = 0; i < 8; i++) watch(quads[i / 4][i % 4], FLOAT16);
    [[unroll]] for (uint i = 0; i < 4; i++) halves[i] = pack_pair(i % 2 == 0 ? quads[i / 2].xy : quads[i / 2].zw, FLOAT16);
    return halves;
}

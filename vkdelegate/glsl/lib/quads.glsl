// Loads four floats as they are stored, and decodes them apart, so that nothing waits for the load.

#define QUAD_FETCH(name) \
    uvec4 name##_fetch4(uint quad) { return name##_type == FLOAT32 ? name##_quads[quad] : uvec4(name##_pairs[quad], 0, 0); }

vec4 unpack_quad(uvec4 words, uint type) {
    return type == FLOAT32 ? uintBitsToFloat(words) : vec4(unpack_pair(words.x, type), unpack_pair(words.y, type));
}

// Buffers of any element type. The runtime binds them by name and sets NAME_type to match.
// Indices count elements; a function that ends in 2 or 4 needs a multiple of that.

#define BUFFER_VIEWS(slot, name, access)                                                \
    layout(constant_id = 100 + slot) const uint name##_type = FLOAT32;                  \
    layout(binding = slot) access buffer name##_Words { uint name##_words[]; };         \
    layout(binding = slot) access buffer name##_Pairs { uvec2 name##_pairs[]; };        \
    layout(binding = slot) access buffer name##_Quads { uvec4 name##_quads[]; };

#define BUFFER_LOADS(name)                                                              \
    float name##_load(uint index) {                                                     \
        return unpack_float(name##_words[word_index(index, name##_type)], index, name##_type); \
    }                                                                                   \
    vec4 name##_load4(uint index) {                                                     \
        if (name##_type == FLOAT32) return uintBitsToFloat(name##_quads[index / 4]);    \
        uvec2 words = name##_pairs[index / 4];                                          \
        return vec4(unpack_pair(words.x, name##_type), unpack_pair(words.y, name##_type)); \
    }                                                                                   \
    Long name##_load_long(uint index) {                                                 \
        if (name##_type == INT64) return name##_pairs[index];                           \
        return unpack_long(name##_words[word_index(index, name##_type)], index, name##_type); \
    }

// The largest finite magnitude that this invocation has stored as a half. Doubling drops a float's
// sign, and adding one to the exponent wraps infinity and NaN around to nothing. Unless the shader is
// linked to report an overflow, nothing reads this and the driver drops it.
uint largest_half = 0;
uint magnitude(float x) { return floatBitsToUint(x) * 2 + 0x01000000u; }
void watch(float x, uint type) { largest_half = type == FLOAT16 ? max(largest_half, magnitude(x)) : largest_half; }

// A lone narrow element shares its word with other invocations' elements, hence the atomics.
#define BUFFER_STORES(name)                                                             \
    void name##_store_bits(uint index, uint bits) {                                     \
        if (bits_of(name##_type) == 32) {                                               \
            name##_words[index] = bits;                                                 \
            return;                                                                     \
        }                                                                               \
        int start = bit_index(index, name##_type), count = int(bits_of(name##_type));   \
        uint word = word_index(index, name##_type);                                     \
        atomicAnd(name##_words[word], bitfieldInsert(~0u, 0u, start, count));           \
        atomicOr(name##_words[word], bitfieldInsert(0u, bits, start, count));           \
    }                                                                                   \
    void name##_store(uint index, float x) {                                            \
        watch(x, name##_type);                                                          \
        bool whole = name##_type == FLOAT32;                                            \
        name##_store_bits(index, whole ? floatBitsToUint(x) : pack_pair(vec2(x, 0), name##_type)); \
    }                                                                                   \
    void name##_store2(uint index, float x, float y) {                                  \
        watch(x, name##_type);                                                          \
        watch(y, name##_type);                                                          \
        if (name##_type == FLOAT32) name##_pairs[index / 2] = floatBitsToUint(vec2(x, y)); \
        else name##_words[index / 2] = pack_pair(vec2(x, y), name##_type);              \
    }                                                                                   \
    void name##_store4(uint index, float x, float y, float z, float w) {                \
        if (name##_type == FLOAT32) {                                                   \
            name##_quads[index / 4] = floatBitsToUint(vec4(x, y, z, w));                \
        } else {                                                                        \
            [[unroll]] for (uint i = 0; i < 4; i++) watch(vec4(x, y, z, w)[i], name##_type); \
            name##_pairs[index / 4] =                                                   \
                uvec2(pack_pair(vec2(x, y), name##_type), pack_pair(vec2(z, w), name##_type)); \
        }                                                                               \
    }                                                                                   \
    void name##_store_long(uint index, Long value) {                                    \
        if (name##_type == INT64) name##_pairs[index] = value;                          \
        else name##_store_bits(index, value.x);                                         \
    }                                                                                   \
    void name##_store4_long(uint index, Long x, Long y, Long z, Long w) {               \
        uvec4 low = uvec4(x.x, y.x, z.x, w.x);                                          \
        if (name##_type == INT64) {                                                     \
            name##_quads[index / 2] = uvec4(x, y);                                      \
            name##_quads[index / 2 + 1] = uvec4(z, w);                                  \
        } else if (name##_type == INT32) {                                              \
            name##_quads[index / 4] = low;                                              \
        } else if (name##_type == INT16) {                                              \
            name##_pairs[index / 4] = low.xz & 0xFFFFu | low.yw << 16;                  \
        } else if (name##_type == INT4) {                                               \
            for (uint i = 0; i < 4; i++) name##_store_bits(index + i, low[i]);          \
        } else {                                                                        \
            low = (low & 0xFFu) << uvec4(0, 8, 16, 24);                                 \
            name##_words[index / 4] = low.x | low.y | low.z | low.w;                    \
        }                                                                               \
    }

// Slots 0 to 3 are the kernel's own; chains use those above.
#define INPUT(slot, name) BUFFER_VIEWS(slot, name, readonly) BUFFER_LOADS(name)
#define OUTPUT(slot, name) BUFFER_VIEWS(slot, name, ) BUFFER_LOADS(name) BUFFER_STORES(name)

// A small kernel is mostly waits for memory, and the sink's loads would add one at its very end.
// So it loads them once at its start too, where they overlap with its own and stay in the cache.

// Linking replaces the body: it adds up the first element of each of the sink's plain loads.
float touch_sink(uint row, uint column) { keep_vocabulary(); return 0; }

// Zero, but the driver cannot know that, and so must keep the loads.
float zero_after(float touched) { return uintBitsToFloat(floatBitsToUint(touched) & gl_WorkGroupID.z); }

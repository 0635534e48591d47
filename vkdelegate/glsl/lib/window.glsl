// The geometry of a sliding window over up to three dimensions; x is the innermost.
// The push constants hold `input_size` and `output_size`, as depth, height, width.

layout(constant_id = 60) const int SIZE_X = 1;
layout(constant_id = 61) const int SIZE_Y = 1;
layout(constant_id = 62) const int SIZE_Z = 1;
layout(constant_id = 63) const int STRIDE_X = 1;
layout(constant_id = 64) const int STRIDE_Y = 1;
layout(constant_id = 65) const int STRIDE_Z = 1;
layout(constant_id = 66) const int PADDING_X = 0;
layout(constant_id = 67) const int PADDING_Y = 0;
layout(constant_id = 68) const int PADDING_Z = 0;
layout(constant_id = 69) const int DILATION_X = 1;
layout(constant_id = 70) const int DILATION_Y = 1;
layout(constant_id = 71) const int DILATION_Z = 1;
layout(constant_id = 72) const bool VOLUME = false;
layout(constant_id = 73) const bool TRANSPOSED = false;

const uint TAPS = uint(SIZE_X * SIZE_Y * SIZE_Z);

uint pixel_at(uvec3 position) { return (position.z * p.input_size[1] + position.y) * p.input_size[2] + position.x; }

// Where an output pixel's first tap falls, and in w the pixel that the taps' pixels count from.
ivec4 window_origin(uint pixel) {
    uint line = quotient(pixel, p.output_size[2]), plane = quotient(line, p.output_size[1]);
    uint image = VOLUME ? quotient(plane, p.output_size[0]) : plane;
    ivec3 position = ivec3(pixel - line * p.output_size[2], line - plane * p.output_size[1], VOLUME ? plane - image * p.output_size[0] : 0);
    ivec3 stride = ivec3(STRIDE_X, STRIDE_Y, STRIDE_Z), padding = ivec3(PADDING_X, PADDING_Y, PADDING_Z);
    uint first = image * (p.input_size[0] * p.input_size[1] * p.input_size[2]);
    if (TRANSPOSED) return ivec4(position + padding, first);
    position = position * stride - padding;
    return ivec4(position, first + pixel_at(position));
}

// Finds the input pixel under a tap. Returns false where that is padding.
bool window_pixel(ivec4 origin, uint tap, out uint pixel) {
    const uint width = uint(SIZE_X), height = uint(SIZE_Y);
    ivec3 shift = ivec3(tap % width, VOLUME ? tap / width % height : tap / width, VOLUME ? tap / (width * height) : 0);
    shift *= ivec3(DILATION_X, DILATION_Y, DILATION_Z);
    // A negative position wraps around to a huge one, and so counts as outside.
    uvec3 position = uvec3(TRANSPOSED ? origin.xyz - shift : origin.xyz + shift);
    bool on_grid = true;
    if (TRANSPOSED) {
        uvec3 stride = uvec3(STRIDE_X, STRIDE_Y, STRIDE_Z);
        on_grid = position % stride == uvec3(0) && all(greaterThanEqual(ivec3(position), ivec3(0)));
        position /= stride;
    }
    pixel = uint(origin.w) + pixel_at(TRANSPOSED ? position : shift);
    bvec3 inside = lessThan(position, uvec3(p.input_size[2], p.input_size[1], p.input_size[0]));
    return all(bvec4(inside.xy, inside.z || !VOLUME, on_grid));
}

// Slides a window over each channel on its own. Source and sink are pixels by channels, and an
// invocation takes four channels of one pixel. The includer defines `start` and `accumulate`.

void run() {
    uint quads = ceil_div(p.channels, 4), index = group_index() * GROUP_SIZE + invocation_index();
    uint pixel = quotient(index, quads), channel = (index - pixel * quads) * 4;
    if (pixel >= p.pixels) return;

    ivec4 origin = window_origin(pixel);
    vec4 total = start();
    // Padding reads pixel 0 rather than branching, so that all of a batch's loads overlap.
    const uint BATCH = TAPS <= 25 ? TAPS : SIZE_X <= 16 ? uint(SIZE_X) : 1;
    for (uint first = 0; first < TAPS; first += BATCH) {
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            uint source;
            bool inside = window_pixel(origin, first + i, source);
            vec4 values = fetch4(inside ? source : 0, channel, p.channels, 0);
            total = accumulate(total, inside ? values : start(), (first + i) * quads * 4 + channel);
        }
    }
    emit4(pixel, channel, p.channels, total);
}

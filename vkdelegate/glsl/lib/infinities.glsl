// A device may assume that arithmetic never meets infinity or NaN. So those are only moved about and
// tested as bits, and finite inputs must not overflow on their way to a finite result.

// Set for a driver that is known to follow IEEE 754 unasked. It needs none of the guards below.
layout(constant_id = 120) const bool KEEPS_INFINITIES = false;

const float LARGEST = 3.40282347e38;

// Grids are one deep. A compiler that could see these constants might drop the code that picks them.
float hidden_constant(uint bits) { return uintBitsToFloat(KEEPS_INFINITIES ? bits : bits * gl_NumWorkGroups.z); }
#define INFINITY hidden_constant(0x7F800000u)
#define MINUS_INFINITY hidden_constant(0xFF800000u)
#define NOT_A_NUMBER hidden_constant(0x7FC00000u)

bool is_nan(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) > 0x7F800000u; }
bool is_infinite(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) == 0x7F800000u; }
bool is_minus_infinity(float x) { return floatBitsToUint(x) == 0xFF800000u; }

// Integers that compare as the floats do, NaN aside.
int rank_of(float x) { return floatBitsToInt(x) < 0 ? -(floatBitsToInt(x) & 0x7FFFFFFF) : floatBitsToInt(x); }
bool is_below(float a, float b) { return KEEPS_INFINITIES ? a < b : rank_of(a) < rank_of(b); }
float greater_of(float a, float b) { return KEEPS_INFINITIES ? max(a, b) : is_below(a, b) ? b : a; }
float lesser_of(float a, float b) { return KEEPS_INFINITIES ? min(a, b) : is_below(b, a) ? b : a; }

// For the argument of a function that is flat beyond ±limit. NaN becomes a number too.
float tamed(float x, float limit) {
    uint bits = floatBitsToUint(x);
    return KEEPS_INFINITIES ? x : uintBitsToFloat(min(bits & 0x7FFFFFFFu, floatBitsToUint(limit)) | bits & 0x80000000u);
}

float keeping_nan(float x, float result) { return !KEEPS_INFINITIES && is_nan(x) ? x : result; }

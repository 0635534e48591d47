// The buffers that chains use, and the plumbing that compiler/linking.py calls to address them.

OUTPUT(4, result)
layout(binding = 5) buffer fault_Words { uint fault; };
INPUT(6, operand0)
INPUT(7, operand1)
INPUT(8, operand2)
INPUT(9, operand3)
INPUT(10, operand4)
INPUT(11, operand5)
INPUT(12, operand6)
INPUT(13, operand7)

uint pushed(uint index) { return p.chain[index]; }

uint index_within(uint index, uint size) { return index % size; }
uint index_across(uint index, uint size) { return index / size; }
uint advance(uint address, uint steps, uint stride) { return address + steps * stride; }
// Operators keep the distance in range, unless a crafted file has misled them.
uint displace(uint address, Long distance, uint reach) { return address + min(distance.x, reach); }

float from_bits(uint bits) { return uintBitsToFloat(bits); }
Long from_words(uint low, uint high) { return Long(low, high); }
Long same_long(Long value) { return value; }

float component_x(vec4 vector) { return vector.x; }
float component_y(vec4 vector) { return vector.y; }
float component_z(vec4 vector) { return vector.z; }
float component_w(vec4 vector) { return vector.w; }
vec4 join_vector(float x, float y, float z, float w) { return vec4(x, y, z, w); }

// The host raises the problem with this number once the call is over.
Long long_checked(Long value, Long is_valid, Long problem) {
    if (is_valid.x != 0) return value;
    fault = problem.x;
    return Long(0);
}

// From 65,520 on, a float rounds to infinity as a half. The number is OVERFLOW in format/executable.py.
void report_overflow() {
    if (largest_half >= magnitude(65520.0)) fault = 0xFFFFFFFFu;
}

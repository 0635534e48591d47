// A weight reaches the device when it is first needed, and only in the layout that is.
#pragma once

#include "runtime/session.h"

namespace vkd {

// Gives an executable its pipelines, its weights and its state, unless they are there already.
void load_for(const Executable& executable, Program& program, const DataSource& source);

// The memory of a buffer that `load_for` has made.
const Allocation& resident_memory(const Program& program, const Buffer& buffer);

void reset_state(Program& program, const DataSource& source);

// Starts the random numbers over.
void reseed(Session& session, uint64_t seed);

// The bytes that a weight or a piece of state starts as. It must have a key.
Contents first_contents(const stored::Resident& resident, const DataSource& source);

}  // namespace vkd

// Greedy generation, with a file that `export_causal_lm` made.
#pragma once

#include "open_model.h"

namespace vkd::runner {

// Prints each token as it comes.
void generate(OpenModel& model, const Options& options);

}  // namespace vkd::runner

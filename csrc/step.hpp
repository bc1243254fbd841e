// Whole blocks and decoder layers, for inference. They are compiled on their own, in step.cpp.
#pragma once

#include "turnout.h"

namespace turnout {

void run_block(const TurnoutBlock& call);
void run_step(const TurnoutStep& step);

}  // namespace turnout

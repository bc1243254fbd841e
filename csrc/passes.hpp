// The kernel's passes for one dtype. Each dtype is compiled on its own, in passes.cpp, so that variants
// which differ only in bfloat16 or in integer arithmetic share the rest.
#pragma once

#include "turnout.h"

namespace turnout {

template <class T>
struct Passes {
    static void forward(const TurnoutCall& call, void* y);
    static void backward(const TurnoutCall& call, const void* grad_y, const TurnoutGradients& gradients);
    static void linear(const TurnoutLinear& call, void* y);
    static void linear_gradient(const TurnoutLinear& call, const void* grad_y, void* grad_weights);
};

}  // namespace turnout

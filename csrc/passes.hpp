// The kernel's passes for one dtype. Each dtype is compiled on its own, in passes.cpp, so that variants
// which differ only in bfloat16 or in integer arithmetic share the rest.
#pragma once

#include "simd.hpp"
#include "turnout.h"

namespace turnout {

template <class T>
struct Passes {
    static void forward(const TurnoutCall& call, void* y);
    static void backward(const TurnoutCall& call, const void* grad_y, const TurnoutGradients& gradients);
    static void linear(const TurnoutLinear& call, void* y);
    static void linear_gradient(const TurnoutLinear& call, const void* grad_y, void* grad_weights);

    // With weights of type T, and tokens and results in float32.
    static void forward_float32(const TurnoutCall& call, float* y);
    static void linear_float32(const TurnoutLinear& call, float* y);
};

// Calls body(T{}) for the element type that a valid dtype code names.
template <class Body>
TURNOUT_INLINE auto with_dtype(Index dtype, Body body) {
    if (dtype == TURNOUT_FLOAT32) return body(float{});
    return dtype == TURNOUT_BFLOAT16 ? body(BFloat16{}) : body(Float16{});
}

}  // namespace turnout

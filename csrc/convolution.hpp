// A short causal convolution along each sequence, with its own weights for each feature:
//
//   y[t] = sum over j of w[j] * x[t - j]      dx[t] = sum over j of w[j] * dy[t + j]
#pragma once

#include "passes.hpp"
#include "schedule.hpp"

namespace turnout {

template <class T>
void convolve_sequence(const TurnoutConvolution& call, Index sequence) {
    const Index length = call.length, width = call.width, start = sequence * length * width;
    const T* x = static_cast<const T*>(call.x) + start;
    const T* grad_y = call.grad_y ? static_cast<const T*>(call.grad_y) + start : nullptr;
    float* grad_weights = grad_y ? call.grad_weights + sequence * call.taps * width : nullptr;
    if (grad_y) std::fill_n(grad_weights, call.taps * width, 0.f);
    for (Index t = 0; t < length; ++t) {
        const Index taps = std::min(call.taps, grad_y ? length - t : t + 1);
        for (Index c = 0; c < width; c += kLanes) {
            const Index count = width - c;
            const Vec own = load(x + t * width + c, count);
            Vec sum{};
            for (Index j = 0; j < taps; ++j) {
                const Vec other =
                    load(grad_y ? grad_y + (t + j) * width + c : x + (t - j) * width + c, count);
                sum = fma(load(call.weights + j * width + c, count), other, sum);
                if (!grad_y) continue;
                float* so_far = grad_weights + j * width + c;
                store(so_far, fma(own, other, load(so_far, count)), count);
            }
            store(static_cast<T*>(call.out) + start + t * width + c, sum, count);
        }
    }
}

template <class T>
void convolve(const TurnoutConvolution& call) {
    const Index work = copy_work(call.sequences * call.length, call.taps * call.width);
    Threads(call.threads, call.parallel_for).run(call.sequences, work, [&](Index sequence, Index) {
        convolve_sequence<T>(call, sequence);
    });
}

}  // namespace turnout

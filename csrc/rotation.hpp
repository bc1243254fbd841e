// Rotary position embedding (RoPE) of queries and keys, after an optional RMSNorm of each head (QK-norm).
// With the rotation R, r = 1 / sqrt(mean(x * x) + epsilon) and g = transpose(R) * dy:
//
//   y = R * x * r      dx = (g - x * r * r * mean(g * x)) * r
#pragma once

#include <cmath>

#include "passes.hpp"
#include "schedule.hpp"

namespace turnout {

// `out` may be `grad_y`, because a pair of features is read before it is written.
template <class T>
void rotate_head(const TurnoutRotation& call, const float* cos, const float* sin, const T* x, const T* grad_y,
                 T* out) {
    const Index pairs = call.width / 2;
    struct Halves {
        Vec first, second;
    };
    const auto halves = [&](const T* values, Index c) {
        return Halves{load(values + c, pairs - c), load(values + pairs + c, pairs - c)};
    };
    const auto turned = [&](Index c) {
        const auto [first, second] = halves(grad_y ? grad_y : x, c);
        const Vec cosine = load(cos + c, pairs - c), sine = load(sin + c, pairs - c) * splat(grad_y ? -1 : 1);
        return Halves{first * cosine - second * sine, second * cosine + first * sine};
    };
    float scale = 1, along_x = 0;
    if (call.epsilon > 0) {
        Vec squares{}, products{};
        for (Index c = 0; c < pairs; c += kLanes) {
            const auto [first, second] = halves(x, c);
            squares = fma(first, first, fma(second, second, squares));
            if (!grad_y) continue;
            const Halves g = turned(c);
            products = fma(g.first, first, fma(g.second, second, products));
        }
        scale = 1 / std::sqrt(total(squares) / call.width + float(call.epsilon));
        if (grad_y) along_x = -scale * scale * total(products) / call.width;
    }
    for (Index c = 0; c < pairs; c += kLanes) {
        Halves result = turned(c);
        if (grad_y && call.epsilon > 0) {
            const auto [first, second] = halves(x, c);
            result = {fma(splat(along_x), first, result.first), fma(splat(along_x), second, result.second)};
        }
        store(out + c, result.first * splat(scale), pairs - c);
        store(out + pairs + c, result.second * splat(scale), pairs - c);
    }
}

template <class T>
void rotate_rows(const TurnoutRotation& call) {
    const Index work = copy_work(call.rows, call.heads * call.width);
    Threads(call.threads, call.parallel_for).share_out(work, [&](Share share) {
        const Range rows = share.of(call.rows);
        for (Index row = rows.begin; row < rows.end; ++row) {
            const Index angles = row % call.length * (call.width / 2);
            for (Index head = 0; head < call.heads; ++head) {
                const T* x = static_cast<const T*>(call.x) + row * call.x_stride + head * call.width;
                T* out = static_cast<T*>(call.out) + row * call.out_stride + head * call.width;
                rotate_head<T>(call, call.cos + angles, call.sin + angles, x, call.backward ? out : nullptr,
                               out);
            }
        }
    });
}

}  // namespace turnout

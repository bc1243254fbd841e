// RMSNorm. With r = 1 / sqrt(mean(x * x) + epsilon) and g = dy * w:
//
//   y = x * r * w      dx = (g - x * r * r * mean(g * x)) * r      dw = sum of dy * x * r
#pragma once

#include <cmath>

#include "passes.hpp"
#include "schedule.hpp"

namespace turnout {

template <class T>
void normalize_row(const TurnoutRmsNorm& call, Index row) {
    const Index width = call.width;
    const T *x = static_cast<const T*>(call.x) + row * width, *weight = static_cast<const T*>(call.weight);
    const T* grad_y = call.grad_y ? static_cast<const T*>(call.grad_y) + row * width : nullptr;
    const auto weighted = [&](const T* values, Index c) {
        return load(values + c, width - c) * load(weight + c, width - c);
    };
    Vec squares{}, products{};
    for (Index c = 0; c < width; c += kLanes) {
        const Vec values = load(x + c, width - c);
        squares = fma(values, values, squares);
        if (grad_y) products = fma(weighted(grad_y, c), values, products);
    }
    const float scale = 1 / std::sqrt(total(squares) / width + float(call.epsilon));
    const Vec along_x = splat(-scale * scale * total(products) / width);
    for (Index c = 0; c < width; c += kLanes) {
        const Vec values =
            grad_y ? fma(along_x, load(x + c, width - c), weighted(grad_y, c)) : weighted(x, c);
        store(static_cast<T*>(call.out) + row * width + c, values * splat(scale), width - c);
    }
    if (!call.weight_sums) return;
    float* sums = call.weight_sums + row / call.rows_in_a_sum * width;
    for (Index c = 0; c < width; c += kLanes) {
        const Vec normalized = load(x + c, width - c) * splat(scale);
        store(sums + c, fma(load(grad_y + c, width - c), normalized, load(sums + c, width - c)), width - c);
    }
}

template <class T>
void normalize_rows(const TurnoutRmsNorm& call) {
    Threads(call.threads, call.parallel_for).share_out(copy_work(call.rows, call.width), [&](Share share) {
        const Range rows = share.of(call.rows, call.weight_sums ? call.rows_in_a_sum : 1);
        for (Index row = rows.begin; row < rows.end; ++row) normalize_row<T>(call, row);
    });
}

}  // namespace turnout

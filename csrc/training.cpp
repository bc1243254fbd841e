#include "training.hpp"

#include "convolution.hpp"
#include "dense_adapter.hpp"
#include "rms_norm.hpp"
#include "rotation.hpp"
#include "training_attention.hpp"

namespace turnout {

void run_attention(const TurnoutSelfAttention& call, TurnoutHeads out,
                   const TurnoutHeadGradients* gradients) {
    TrainingAttention::run(call, out, gradients);
}

void run_rms_norm(const TurnoutRmsNorm& call) {
    with_dtype(call.dtype, [&]<class T>(T) { normalize_rows<T>(call); });
}

void run_rotation(const TurnoutRotation& call) {
    with_dtype(call.dtype, [&]<class T>(T) { rotate_rows<T>(call); });
}

void run_convolution(const TurnoutConvolution& call) {
    with_dtype(call.dtype, [&]<class T>(T) { convolve<T>(call); });
}

void adapter_forward(const TurnoutAdapter& call, const void* base, void* y) {
    with_dtype(call.dtype, [&]<class T>(T) { DenseAdapter<T>(call).forward(base, y); });
}

void adapter_backward(const TurnoutAdapter& call, const void* grad_y, void* grad_x, float* grad_a,
                      float* grad_b) {
    with_dtype(call.dtype,
               [&]<class T>(T) { DenseAdapter<T>(call).backward(grad_y, grad_x, grad_a, grad_b); });
}

}  // namespace turnout

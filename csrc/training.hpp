// What training needs beside the GEMMs: attention over whole sequences, RMSNorm, RoPE, a short convolution,
// and LoRA on dense layers.
#pragma once

#include "turnout.h"

namespace turnout {

void run_attention(const TurnoutSelfAttention& call, TurnoutHeads out, const TurnoutHeadGradients* gradients);
void run_rms_norm(const TurnoutRmsNorm& call);
void run_rotation(const TurnoutRotation& call);
void run_convolution(const TurnoutConvolution& call);
void adapter_forward(const TurnoutAdapter& call, const void* base, void* y);
void adapter_backward(const TurnoutAdapter& call, const void* grad_y, void* grad_x, float* grad_a,
                      float* grad_b);

}  // namespace turnout

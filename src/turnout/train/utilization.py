"""Model FLOP utilisation (MFU): the FLOPs that a step needs, over what the device does in a dense GEMM."""

import time
from functools import cache

import torch
from torch import nn

from turnout.model.attention import RotaryMixer
from turnout.model.decoder import Decoder
from turnout.model.running import language_model
from turnout.model.sizes import idle_parameters, parameters
from turnout.observe.layers import find_layers

_LONG_ENOUGH, _LARGEST, _ROUNDS = 0.008, 8192, 5  # a GEMM's seconds, and its size


def flops_per_token(model: nn.Module, context: int) -> float:
    """Count a token's FLOPs, forward and backward: 6 for each weight that it meets, and causal attention's.

    Attention is counted only for Turnout's own decoder. Mamba-2's scan and recomputation are not.
    """
    embedding = language_model(model).embedding.weight
    is_tied = sum(one is embedding for _, one in model.named_parameters(remove_duplicate=False)) > 1
    weights = parameters(model) - (0 if is_tied else embedding.numel())
    for layer in find_layers(model, allow_dense=True):
        weights -= idle_parameters(layer.module.get_submodule("experts"), layer.top_k, layer.num_experts)
    if not isinstance(model, Decoder):
        return 6 * weights
    spans = [min(one.window or context, context) for one in model.modules() if isinstance(one, RotaryMixer)]
    seen_keys = sum(span - span * (span - 1) / (2 * context) for span in spans)  # by the mean query
    heads = len(model.mtp) * model.head.weight.numel()
    return 6 * (weights + heads) + 12 * seen_keys * model.config.heads * model.config.d_head


@cache
def dense_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Measure the FLOP/s of torch's square GEMM. `threads` only keeps the answers for each number apart."""

    def seconds(matrix: torch.Tensor) -> float:
        start = time.perf_counter()
        float(torch.nn.functional.linear(matrix, matrix)[0, 0])
        return time.perf_counter() - start

    size = 128
    while True:
        matrix = torch.arange(size * size, device=device).sin().view(size, size).to(dtype)
        if (taken := min(seconds(matrix) for _ in range(_ROUNDS))) >= _LONG_ENOUGH or size >= _LARGEST:
            return 2 * size**3 / taken
        size *= 2

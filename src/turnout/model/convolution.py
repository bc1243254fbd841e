"""A short causal convolution, which lets each feature see its last few tokens before a mixer or an FFN."""

import torch
from torch import Tensor, nn

from turnout._sizes import check_sizes
from turnout.kernels.convolution import causal_convolution
from turnout.model.kv_cache import Cache, Counts, Tail
from turnout.model.mixer import Mixer


class ConvolutionCache(Cache):
    """The convolution's last inputs."""

    def __init__(self, capacity: int, undo: int, taps: int) -> None:
        super().__init__(capacity, undo)
        self.inputs = Tail(taps - 1 + undo)

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes

    def _forget(self, tokens: int) -> None:
        self.inputs.forget(tokens)


class ShortConvolution(Mixer[ConvolutionCache]):
    """A depthwise causal convolution over a token and the `taps` − 1 before it: y[t] = Σⱼ w[j] ⊙ x[t − j].

    It starts as the identity plus small random weights, like a Canon layer (Allen-Zhu 2025).
    """

    def __init__(self, d_model: int, taps: int) -> None:
        super().__init__(d_model)
        check_sizes(taps=taps)
        self.taps, self.weight = taps, nn.Parameter(torch.empty(taps, d_model))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.uniform_(-(self.taps**-0.5), self.taps**-0.5)[0] += 1

    def _new_cache(self, capacity: int, undo: int) -> ConvolutionCache:
        return ConvolutionCache(capacity, undo, self.taps)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        return (self.taps - 1) * self.d_model * dtype.itemsize

    def _mix(self, x: Tensor, counts: Counts, cache: ConvolutionCache | None) -> Tensor:
        if cache is None:
            return causal_convolution(x, self.weight)
        earlier = self.taps - 1
        return causal_convolution(cache.inputs.extend(x, counts, earlier=earlier), self.weight)[:, earlier:]

    def extra_repr(self) -> str:
        return f"taps={self.taps}"

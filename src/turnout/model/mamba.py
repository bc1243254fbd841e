"""The Mamba-2 mixer (Dao and Gu 2024, arXiv:2405.21060)."""

import math
from collections import deque
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from turnout._sizes import check_multiples, check_sizes
from turnout.formats.precision import upcast
from turnout.model.kv_cache import Cache, Counts, Tail, held_bytes
from turnout.model.mixer import Mixer
from turnout.model.norm import EPSILON, full_precision

State = Float[Tensor, "batch groups heads d_head d_state"]

_INITIAL_STEPS, _INITIAL_RATES = (1e-3, 1e-1), (1.0, 16.0)  # the ranges of Δ and exp(A)
_MIN_LOG_DECAY = -40.0  # below float64's precision. Lower ones give subnormals, which are slow.


class ScanInputs(NamedTuple):
    """Inputs of S_t = exp(log_decay_t)·S_(t−1) + x_t B_tᵀ, y_t = S_t C_t. A group's heads share B and C."""

    x: Float[Tensor, "batch length groups heads d_head"]
    log_decay: Float[Tensor, "batch length groups heads"]
    b: Float[Tensor, "batch length groups d_state"]
    c: Float[Tensor, "batch length groups d_state"]

    def at(self, index: int | slice) -> "ScanInputs":
        return ScanInputs(*(tensor[:, index] for tensor in self))


class StateCache(Cache):
    """Mamba-2's cache: the convolution's last inputs, and the states after the last `undo` + 1 tokens."""

    def __init__(self, capacity: int, undo: int, conv_width: int) -> None:
        super().__init__(capacity, undo)
        self.inputs = Tail(conv_width - 1 + undo)
        self.states: deque[Tensor] = deque(maxlen=undo + 1)

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + held_bytes(*self.states)

    def _forget(self, tokens: int) -> None:
        self.inputs.forget(tokens)
        for _ in range(tokens):
            self.states.pop()


class Mamba2(Mixer[StateCache]):
    """The Mamba-2 state-space layer. Its state, in at least float32, does not grow with the tokens.

    S_t = exp(−exp(A)·Δ)·S_(t−1) + Δ·x_t B_tᵀ and y = S_t C_t + D·x_t, with Δ = softplus(dt + bias).
    A causal convolution and SiLU come before that, and a gated RMSNorm after.

    Args:
        heads, d_head: their product is the inner width, commonly 2·`d_model`.
        d_state: the columns of each head's state.
        groups: the number of B and C, which neighbouring heads share. Each group is normalised alone.
        chunk: the tokens per chunk of the parallel scan. It changes the speed, and not the result.
    """

    def __init__(
        self,
        d_model: int,
        heads: int,
        d_head: int,
        *,
        d_state: int,
        groups: int = 1,
        conv_width: int = 4,
        chunk: int = 32,
    ) -> None:
        super().__init__(d_model)
        check_multiples(heads=heads, groups=groups)
        check_sizes(d_head=d_head, d_state=d_state, conv_width=conv_width, chunk=chunk)
        self.heads, self.d_head, self.d_state, self.groups = heads, d_head, d_state, groups
        self.conv_width, self.chunk = conv_width, chunk
        self.d_inner = heads * d_head
        self._channels = self.d_inner + 2 * groups * d_state  # x, B and C
        self.step_bias, self.log_rate, self.skip = (nn.Parameter(torch.empty(heads)) for _ in range(3))
        self.norm_weight = nn.Parameter(torch.empty(self.d_inner))
        self.reset_parameters()
        self.project = nn.Linear(d_model, self.d_inner + self._channels + heads, bias=False)  # gate, xBC, dt
        self.conv = nn.Conv1d(self._channels, self._channels, conv_width, groups=self._channels)
        self.out = nn.Linear(self.d_inner, d_model, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.step_bias.uniform_(*map(math.log, _INITIAL_STEPS)).exp_().expm1_().log_()  # softplus, inverted
        self.log_rate.uniform_(*_INITIAL_RATES).log_()
        self.skip.fill_(1)
        self.norm_weight.fill_(1)

    def _new_cache(self, capacity: int, undo: int) -> StateCache:
        return StateCache(capacity, undo, self.conv_width)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        state = self.d_inner * self.d_state * max(dtype.itemsize, 4)
        return state + (self.conv_width - 1) * self._channels * dtype.itemsize

    def _mix(self, x: Tensor, counts: Counts, cache: StateCache | None) -> Tensor:
        gate, channels, steps = self.project(x).split([self.d_inner, self._channels, self.heads], -1)
        with full_precision(x):
            channels = F.silu(self._convolved(channels, counts, cache))
            inner, b, c = channels.split([self.d_inner, *[self.groups * self.d_state] * 2], -1)
            steps = F.softplus(upcast(steps) + self.step_bias)
            if counts is not None:  # a step of 0 leaves the state as it is
                steps = steps * (torch.arange(x.shape[1], device=x.device) < counts[:, None])[..., None]
            groups = (self.groups, -1)
            inner = inner.unflatten(-1, (*groups, self.d_head))
            inputs = ScanInputs(
                inner * steps.unflatten(-1, (*groups, 1)),
                (-upcast(self.log_rate).exp() * steps).unflatten(-1, groups),
                b.unflatten(-1, groups),
                c.unflatten(-1, groups),
            )
            y = torch.addcmul(self._scanned(inputs, cache), inner, self.skip.view(*groups, 1)).flatten(3)
            y = F.rms_norm(y * F.silu(upcast(gate)).unflatten(-1, groups), y.shape[-1:], eps=EPSILON)
        return self.out((y.flatten(2) * self.norm_weight).to(x.dtype))

    def _convolved(self, channels: Tensor, counts: Counts, cache: StateCache | None) -> Tensor:
        earlier = self.conv_width - 1
        if cache is None:
            joined = F.pad(channels, (0, 0, earlier, 0))
        else:
            joined = cache.inputs.extend(channels, counts, earlier=earlier)
        assert self.conv.bias is not None
        joined, y = upcast(joined), self.conv.bias
        for shift, weight in enumerate(self.conv.weight[:, 0].T.contiguous()):
            y = torch.addcmul(y, joined[:, shift : shift + channels.shape[1]], weight)
        return y

    def _scanned(self, inputs: ScanInputs, cache: StateCache | None) -> Tensor:
        batch, length, *shape = inputs.x.shape
        states: deque[Tensor] = deque(maxlen=1) if cache is None else cache.states
        if not states:
            states.append(inputs.x.new_zeros(batch, *shape, self.d_state))
        # The last tokens go one by one, which leaves the states that `rewind` returns to.
        stepped = 0 if cache is None else cache.undo
        chunked = length - stepped if length - stepped > 1 else 0
        outputs = []
        if chunked:
            y, state = chunked_scan(inputs.at(slice(chunked)), states[-1], self.chunk)
            outputs.append(y)
            states.append(state)
        for token in range(chunked, length):
            y, state = scan_step(inputs.at(token), states[-1])
            outputs.append(y)
            states.append(state)
        return torch.cat(outputs, 1) if outputs[1:] else outputs[0]


def scan_step(token: ScanInputs, state: State) -> tuple[Float[Tensor, "batch 1 groups heads d_head"], State]:
    """Advance the recurrence by one token, whose tensors have no length axis."""
    x, log_decay, b, c = token
    state = torch.addcmul(state * log_decay.exp()[..., None, None], x[..., None], b[:, :, None, None])
    return (state @ c[:, :, None, :, None]).squeeze(-1).unsqueeze(1), state


def chunked_scan(
    inputs: ScanInputs, state: State, chunk: int
) -> tuple[Float[Tensor, "batch length groups heads d_head"], State]:
    """Run the chunked (SSD) scan: decay-weighted attention within chunks, and a state passed between them."""
    length = inputs.x.shape[1]
    x, log_decay, b, c = (_in_chunks(tensor, min(chunk, length)) for tensor in inputs)
    x, log_decay = x.movedim(2, -2), log_decay.movedim(2, -1)  # [batch, chunks, groups, heads, chunk, ...]
    b, c = b.transpose(2, 3), c.transpose(2, 3)
    # [t, s] sums the tokens after s up to t. A difference of running sums would cancel.
    spans = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[-1]).tril(-1).cumsum(-2)
    decays = spans.clamp(min=_MIN_LOG_DECAY).exp()
    from_start = log_decay.cumsum(-1).clamp(min=_MIN_LOG_DECAY).exp()
    y = ((c @ b.mT).tril().unsqueeze(3) * decays) @ x

    added = torch.einsum("bcghsp,bcgsn->bcghpn", x * decays[..., -1, :, None], b)
    starts = []
    for update, kept in zip(added.unbind(1), from_start[..., -1:, None].unbind(1), strict=True):
        starts.append(state)
        state = torch.addcmul(update, kept, state)
    from_earlier_chunks = torch.einsum("bcgtn,bcghpn->bcghtp", c, torch.stack(starts, 1))
    y = torch.addcmul(y, from_start[..., None], from_earlier_chunks)
    return y.movedim(-2, 2).flatten(1, 2)[:, :length], state.contiguous()


def _in_chunks(tensor: Tensor, chunk: int) -> Tensor:
    """Split the length axis into chunks, zero-padding the last. That does not change the SSM state."""
    if spare := -tensor.shape[1] % chunk:
        tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, spare))
    return tensor.unflatten(1, (-1, chunk))

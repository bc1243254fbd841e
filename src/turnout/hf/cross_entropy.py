"""A language model's cross-entropy, a few tokens at a time, so that a batch's logits never exist whole."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout.model.mtp import NO_TARGET
from turnout.observe.layers import unwrapped

_LOGITS_AT_ONCE = 1 << 24  # 64 MB in float32, and still enough tokens for an efficient GEMM
_LOGITS_IN_CACHE = 1 << 19
_MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")


def summed_cross_entropy(
    model: nn.Module,
    tokens: Int64[Tensor, "batch length"],
    positions: Int64[Tensor, "batch length"],
    targets: Int64[Tensor, "batch length"],
) -> Float[Tensor, ""]:
    """Run a transformers model with a frozen head, and sum the loss of the tokens that have a target."""
    inner: Any = unwrapped(model)
    linear, inputs = inner.get_output_embeddings(), []

    def keep_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        inputs.append(arguments[0])
        return arguments[0][:1, :1].detach()

    with linear.register_forward_pre_hook(keep_input):
        own_logits = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
    (hidden,), head = inputs, _Head.of(linear, inner.config.get_text_config())
    _check_head(head.finished(linear(hidden[:1, :1].detach())), own_logits, inner.config.model_type)
    has_target = targets != NO_TARGET
    rows, chunk = hidden[has_target], max(1, _LOGITS_AT_ONCE // own_logits.shape[-1])
    if not (torch.is_grad_enabled() and rows.requires_grad):
        parts = zip(rows.split(chunk), targets[has_target].split(chunk), strict=True)
        return torch.stack([head.loss_in_place(linear(x), wanted) for x, wanted in parts]).sum()
    return _ChunkedLoss.apply(rows, targets[has_target], head, chunk)


class _Head(NamedTuple):
    """The output layer, and the scale and soft cap that its family applies after it."""

    linear: nn.Module
    scale: float
    cap: float | None

    @classmethod
    def of(cls, linear: nn.Module, config: Any) -> "_Head":
        scale = 1 / (getattr(config, "logits_scaling", None) or 1)
        for name in _MULTIPLIERS:
            scale *= getattr(config, name, None) or 1
        return cls(linear, scale, getattr(config, "final_logit_softcapping", None))

    def finished(self, outputs: Tensor) -> Tensor:
        logits = outputs.float() * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def loss_in_place(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Sum the cross-entropy, and overwrite the linear layer's outputs with their gradient."""
        size = max(1, _LOGITS_IN_CACHE // outputs.shape[1]) if outputs.is_cpu else max(1, len(outputs))
        total = outputs.new_zeros((), dtype=torch.float32)
        for rows, places in zip(outputs.split(size), targets[:, None].split(size), strict=True):
            logits = self.finished(rows)
            slopes = self.scale * (1 - (logits / self.cap).square() if self.cap else 1)
            wanted = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, places)
            sums = logits.exp_().sum(-1, keepdim=True)
            rows.copy_(logits.div_(sums).scatter_add_(-1, places, -torch.ones_like(wanted)).mul_(slopes))
            total += (sums.log() - wanted).sum()
        return total


def _check_head(logits: Tensor, own: Tensor, family: str) -> None:
    if logits.shape != own.shape or (logits - own.float()).norm() > 0.02 * own.float().norm():
        raise ValueError(f"{family} models change their logits after the head, in a way unknown to Turnout")


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk through the head and back at once, and keeps only the hidden states' gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, targets: Tensor, head: _Head, chunk: int) -> Tensor:
        losses, gradients = [], []
        for x, wanted in zip(rows.detach().split(chunk), targets.split(chunk), strict=True):
            with torch.enable_grad():
                logits = head.linear(x.requires_grad_())
            losses.append(head.loss_in_place(values := logits.detach(), wanted))
            gradients += torch.autograd.grad(logits, x, values)
        ctx.save_for_backward(torch.cat(gradients))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad, None, None, None

"""A language model's cross-entropy, a few tokens at a time, so that a batch's logits never exist whole."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout.model.mtp import NO_TARGET
from turnout.observe.layers import unwrapped

_LOGITS_AT_ONCE = 1 << 24  # 64 MB in float32, and still enough tokens for an efficient GEMM
_MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")

Head = Callable[[Tensor], Tensor]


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
    (hidden,), head = inputs, _head_of(linear, inner.config.get_text_config())
    _check_head(head(hidden[:1, :1].detach()), own_logits, inner.config.model_type)
    has_target = targets != NO_TARGET
    rows, chunk = hidden[has_target], max(1, _LOGITS_AT_ONCE // own_logits.shape[-1])
    if not (torch.is_grad_enabled() and rows.requires_grad):
        parts = zip(rows.split(chunk), targets[has_target].split(chunk), strict=True)
        return torch.stack([_loss_in_place(head(x).float(), wanted) for x, wanted in parts]).sum()
    return _ChunkedLoss.apply(rows, targets[has_target], head, chunk)


def _head_of(linear: nn.Module, config: Any) -> Head:
    """Build the function from the last hidden states to the logits, with the family's scale and soft cap."""
    scale = 1 / (getattr(config, "logits_scaling", None) or 1)
    for name in _MULTIPLIERS:
        scale *= getattr(config, name, None) or 1
    cap = getattr(config, "final_logit_softcapping", None)

    def head(hidden: Tensor) -> Tensor:
        logits = linear(hidden).float()
        logits = logits if scale == 1 else logits.mul_(scale)
        return (logits / cap).tanh() * cap if cap else logits

    return head


def _check_head(logits: Tensor, own: Tensor, family: str) -> None:
    if logits.shape != own.shape or (logits - own.float()).norm() > 0.02 * own.float().norm():
        raise ValueError(f"{family} models change their logits after the head, in a way unknown to Turnout")


def _loss_in_place(logits: Tensor, targets: Tensor) -> Tensor:
    """Sum the cross-entropy, and overwrite the logits with its gradient."""
    places = targets[:, None]
    wanted = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, places)
    totals = logits.exp_().sum(-1, keepdim=True)
    logits.div_(totals).scatter_add_(-1, places, -torch.ones_like(wanted))
    return (totals.log() - wanted).sum()


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk through the head and back at once, and keeps only the hidden states' gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, targets: Tensor, head: Head, chunk: int) -> Tensor:
        losses, gradients = [], []
        for x, wanted in zip(rows.detach().split(chunk), targets.split(chunk), strict=True):
            with torch.enable_grad():
                logits = head(x.requires_grad_())
            losses.append(_loss_in_place(values := logits.detach(), wanted))
            gradients += torch.autograd.grad(logits, x, values)
        ctx.save_for_backward(torch.cat(gradients))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad, None, None, None

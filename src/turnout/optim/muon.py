"""`Muon`: momentum that is orthogonalised expert by expert, with AdamW for all but the matrices."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.adamw import adamw

from turnout._sizes import check_sizes

_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # of the quintic Newton-Schulz iteration (Jordan et al. 2024)
_SMALLEST_NORM = 1e-7
_ADAMW_RMS = 0.2  # of a typical AdamW update (Liu et al. 2025, arXiv:2502.16982)


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for matrices and for stacks of them, such as [experts, outputs, inputs].

    Each matrix moves along its own Nesterov momentum, with the singular values brought close to 1. The update
    is scaled by 0.2·√max(rows, columns), the size of AdamW's, so that one learning rate serves both.
    A matrix whose gradient is zero, such as an idle expert, only decays: its stale momentum would otherwise
    be scaled up to a full step. Parameters may be sharded by `turnout.parallel.shard` or by FSDP2.

        optimizer = turnout.Muon(turnout.muon_parameter_groups(model), lr=3e-3)

    Args:
        params: parameters, or groups. A group with `use_muon=False` is trained by AdamW. One with
            `row_blocks=2` has two matrices above each other, such as the gate and the up projection.
        ns_steps: the Newton-Schulz iterations. Fewer are quicker, and leave small singular values smaller.
        ns_dtype: their dtype. By default bfloat16 on a GPU, and float32 on the CPU.
        betas, eps: AdamW's.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        ns_steps: int = 5,
        ns_dtype: torch.dtype | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        options = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        iteration = {"ns_steps": ns_steps, "ns_dtype": ns_dtype, "row_blocks": 1}
        # `fused` makes `load_state_dict` put AdamW's step counts on their parameters' devices.
        super().__init__(params, {**options, **iteration, "use_muon": True, "fused": True})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            update = _muon_step if group["use_muon"] else _adamw_step
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel():
                    update(parameter, parameter.grad, self.state[parameter], group)
        return loss


def _check_group(group: dict[str, Any]) -> None:
    check_sizes(ns_steps=group["ns_steps"], row_blocks=group["row_blocks"])
    for name in ("lr", "weight_decay", "eps"):
        if not group[name] >= 0:
            raise ValueError(f"{name} must be at least 0, got {group[name]}")
    if not all(0 <= value < 1 for value in (group["momentum"], *group["betas"])):
        found = f"{group['momentum']} and {group['betas']}"
        raise ValueError(f"momentum and betas must be at least 0 and below 1, got {found}")
    for parameter in group["params"] if group["use_muon"] else ():
        if parameter.dim() < 2:
            raise ValueError(
                f"Muon is for matrices, and a parameter is {list(parameter.shape)}: pass "
                "turnout.muon_parameter_groups(model), or put it in a group with use_muon=False"
            )
        if parameter.shape[-2] % group["row_blocks"]:
            raise ValueError(f"{list(parameter.shape)} has no {group['row_blocks']} equal blocks of rows")


def _muon_step(parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    buffer, momentum = state["momentum_buffer"], group["momentum"]
    buffer.lerp_(grad, 1 - momentum)
    direction, grad = (_with_whole_matrices(one) for one in (grad.lerp(buffer, momentum), grad))
    *_, rows, columns = parameter.shape
    shape = (-1, rows := rows // group["row_blocks"], columns)
    dtype = group["ns_dtype"] or (torch.float32 if parameter.is_cpu else torch.bfloat16)
    is_busy = torch.linalg.vector_norm(_local(grad).reshape(shape), dim=(1, 2), keepdim=True) != 0
    update = orthogonalized(_local(direction).reshape(shape), group["ns_steps"], dtype, is_busy)
    update = update.reshape(_local(direction).shape)
    if isinstance(direction, DTensor):
        whole: dict[str, Any] = {"shape": direction.shape, "stride": direction.stride()}
        update = DTensor.from_local(update.contiguous(), direction.device_mesh, direction.placements, **whole)
        update = update.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
    size = group["lr"] * _ADAMW_RMS * max(rows, columns) ** 0.5
    _local(parameter).mul_(1 - group["lr"] * group["weight_decay"]).sub_(_local(update), alpha=size)


def orthogonalized(
    matrices: Float[Tensor, "count rows columns"], steps: int, dtype: torch.dtype, wanted: Tensor
) -> Float[Tensor, "count rows columns"]:
    """Bring each `wanted` matrix's singular values close to 1, and give zeros for the others."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices * (wanted / norms.clamp(min=_SMALLEST_NORM))).to(dtype)
    (a, b, c), is_tall = _COEFFICIENTS, x.shape[1] > x.shape[2]
    for _ in range(steps):
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = x @ factor if is_tall else factor @ x
    return x


def _with_whole_matrices(tensor: Tensor) -> Tensor:
    """Gather the rows and columns of a sharded tensor. A stack's matrices stay on their ranks."""
    if not isinstance(tensor, DTensor):
        return tensor
    stacked = range(tensor.dim() - 2)
    placements = [one if getattr(one, "dim", None) in stacked else Replicate() for one in tensor.placements]
    return tensor.redistribute(placements=placements)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _adamw_step(parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
    tensors = ([_local(one)] for one in (parameter, grad, state["exp_avg"], state["exp_avg_sq"]))
    (beta1, beta2), options = (
        group["betas"],
        {key: group[key] for key in ("lr", "weight_decay", "eps", "fused")},
    )
    adamw(*tensors, [], [state["step"]], amsgrad=False, maximize=False, beta1=beta1, beta2=beta2, **options)  # type: ignore[arg-type, misc]

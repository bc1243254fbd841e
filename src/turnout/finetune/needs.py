"""What a run will need, found by trying the model on a few tokens."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from turnout.finetune.measuring import summed_loss
from turnout.model.mtp import NO_TARGET
from turnout.model.running import device_of
from turnout.saved.devices import uses_host_memory

_LENGTH, _FIRST = 53, 26  # a prime, so that a tensor's shape shows how it grows with the tokens


@dataclass(frozen=True)
class Probe:
    """What a row saves for the backward pass, and whether its sequences are kept from seeing each other."""

    saved: list[tuple[torch.device, int, bool]]  # where, how many bytes, and whether for pairs of tokens
    can_pack: bool

    def activation_bytes(self, rows: int, length: int, device: torch.device) -> int:
        """Attention masks, and the scores of eager attention, grow with the square of the length."""
        sizes = (
            size * (length / _LENGTH) ** (2 if is_square else 1)
            for place, size, is_square in self.saved
            if uses_host_memory(place) == uses_host_memory(device)
        )
        return round(rows * sum(sizes))


def probe(model: Any) -> Probe:
    """Run two sequences in one row. If any gradient reaches the first from the second, it saw that one."""
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_LENGTH - _FIRST)])
    tokens = torch.arange(_LENGTH) % model.get_input_embeddings().num_embeddings
    row = torch.stack([tokens, positions, tokens.masked_fill(torch.arange(_LENGTH) < _FIRST, NO_TARGET)])
    saved, embedded = dict[int, Tensor](), list[Tensor]()

    def keep(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and tensor.numel() % _LENGTH == 0:
            saved[tensor.data_ptr()] = tensor
        return tensor.detach()

    def follow(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with model.get_input_embeddings().register_forward_hook(follow), hooks:
        loss = summed_loss(model.train(), row[None].to(device_of(model)))
    (gradient,) = torch.autograd.grad(loss, embedded[0])
    sizes = [(one.device, one.nbytes, one.numel() % _LENGTH**2 == 0) for one in saved.values()]
    return Probe(sizes, not gradient[0, :_FIRST].nan_to_num().any())


def trial(model: nn.Module, batch: Tensor) -> tuple[float, float]:
    """Run a micro-batch forward and backward. Return its mean loss and the seconds, and change nothing."""
    start = time.perf_counter()
    (loss := summed_loss(model.train(), batch.to(device_of(model)))).backward()
    mean = float(loss.detach()) / int((batch[:, 2] != NO_TARGET).sum())
    model.zero_grad()
    return mean, time.perf_counter() - start

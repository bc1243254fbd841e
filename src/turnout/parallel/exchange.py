"""A differentiable, asynchronous all-to-all with uneven splits, so that other work can overlap it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from turnout.formats.fp8 import MXFP8

ExchangeFormat = Literal["mxfp8"]
Arrival = Callable[[], Tensor]  # waits, and returns what came


@dataclass(frozen=True)
class Traffic:
    """An all-to-all's split sizes: the rows sent to each rank of the group, and received from each."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    def reversed(self) -> "Traffic":
        return Traffic(self.group, self.received, self.sent)

    def send(self, rows: Tensor, quantize_to: ExchangeFormat | None = None) -> Arrival:
        dtype = rows.dtype
        # As bytes, because gloo refuses some dtypes.
        outgoing = MXFP8.quantize(rows).to_bytes() if quantize_to else _viewed(rows, torch.uint8)
        incoming = outgoing.new_empty(sum(self.received), outgoing.shape[1])
        work = dist.all_to_all_single(incoming, outgoing, self.received, self.sent, self.group, async_op=True)

        def arrive() -> Tensor:
            work.wait()
            return MXFP8.from_bytes(incoming).dequantize(dtype) if quantize_to else _viewed(incoming, dtype)

        return arrive


def _viewed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterpret rows as `dtype`. It flattens first, because an axis of size 0 or 1 may have any stride."""
    width = rows.shape[1] * rows.itemsize // dtype.itemsize
    return rows.contiguous().as_strided([rows.numel()], [1]).view(dtype).view(len(rows), width)


@dataclass(frozen=True)
class Channel:
    """A differentiable asynchronous collective: `forward` is linear, and `transpose` is its backward pass.

    `needs_gradient` must be the same on all ranks: one that left the transpose out would hang the others.
    """

    forward: Callable[[Tensor], Arrival]
    transpose: Callable[[Tensor], Arrival]
    needs_gradient: bool

    def start(self, tensor: Tensor) -> Arrival:
        if not self.needs_gradient:
            return self.forward(tensor.detach())
        # Backward also runs in two halves, around the backward of whatever ran between these.
        in_flight: list[Arrival] = []
        tracked = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
        ticket = _Start.apply(self, in_flight, tracked)
        return lambda: _Finish.apply(self, in_flight, ticket)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: Channel, in_flight: list[Arrival], tensor: Tensor) -> Tensor:
        ctx.in_flight = in_flight
        in_flight.append(channel.forward(tensor))
        return tensor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.in_flight.pop()()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: Channel, in_flight: list[Arrival], ticket: Tensor) -> Tensor:
        ctx.channel, ctx.in_flight = channel, in_flight
        return in_flight.pop()().detach()  # autograd forbids changing a Function's view in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        ctx.in_flight.append(ctx.channel.transpose(gradient))
        return None, None, gradient.new_empty(0)


def swap_headers(headers: Sequence[Tensor], group: dist.ProcessGroup) -> tuple[list[Any], list[Any]]:
    """All-to-all of metadata vectors with one entry per rank. Return the sent and received ones, as lists."""
    outgoing = torch.stack(list(headers), dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received = torch.stack([outgoing.T, incoming.T]).tolist()  # a pass's only host sync
    return sent, received

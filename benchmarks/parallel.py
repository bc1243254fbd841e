"""A sharded layer beside DeepSpeed's, and the bytes that it sends. Run it under torchrun, on Linux."""

import argparse
import copy
import os
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import turnout
from benchmarks import machine
from benchmarks.tables import Table, milliseconds, replace_section
from benchmarks.timing import medians
from benchmarks.workload import STANDARD_SHAPES, Shape

PAGE = Path("docs/parallel.md")
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


class SwiGLU(nn.Module):
    def __init__(self, d_model: int, d_hidden: int) -> None:
        super().__init__()
        self.w_in, self.w_out = (
            nn.Linear(d_model, 2 * d_hidden, bias=False),
            nn.Linear(d_hidden, d_model, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w_in(x).chunk(2, -1)
        return self.w_out(F.silu(gate) * up)


@torch.no_grad()
def deepspeed_twin(layer: turnout.MoE) -> nn.Module:
    """Dropless and free of noise, with the weights of the unsharded `layer`."""
    from deepspeed.moe.layer import MoE

    sizes = {"num_experts": layer.num_experts, "ep_size": dist.get_world_size(), "k": layer.top_k}
    plain = {"drop_tokens": False, "use_rts": False, "top2_2nd_expert_sampling": False}
    twin = MoE(layer.d_model, SwiGLU(layer.d_model, layer.d_hidden), **sizes, **plain).to(
        layer.experts.w_in.dtype
    )
    twin.set_deepspeed_parallelism()
    twin.deepspeed_moe.gate.wg.weight.copy_(layer.router.weight)
    experts = twin.deepspeed_moe.experts.deepspeed_experts
    for number, expert in enumerate(experts, start=dist.get_rank() * len(experts)):
        expert.w_in.weight.copy_(layer.experts.w_in[number])
        expert.w_out.weight.copy_(layer.experts.w_out[number])
    return twin


def sharded(layer: turnout.MoE, mesh: DeviceMesh, **options: str) -> turnout.MoE:
    turnout.parallel.shard(layer := copy.deepcopy(layer), mesh, **options)
    return layer


def step(layer: nn.Module, x: Tensor) -> Tensor:
    """Forward and backward, until the last rank is done."""
    layer.zero_grad()
    y = layer(x.detach().requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    y.backward(x)
    dist.barrier()
    return y.detach()


def alone(layer: nn.Module, x: Tensor) -> None:
    """The first rank takes all the tokens and all the threads, while the others sleep."""
    if dist.get_rank():
        dist.barrier()
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(threads * dist.get_world_size())
    step(layer, x)
    torch.set_num_threads(threads)


def problem(shape: Shape, tokens: int, dtype: torch.dtype) -> tuple[turnout.MoE, Tensor]:
    torch.manual_seed(0)
    return turnout.MoE(*shape, dtype=dtype), torch.randn(
        dist.get_world_size(), tokens, shape.d_model, dtype=dtype
    )


def speed_table(mesh: DeviceMesh, shapes: list[Shape], dtype: torch.dtype, tokens: int, rounds: int) -> str:
    ours = ["Turnout with MXFP8, ms", "Turnout in one process, ms"]
    table, gains = Table(["shape (d, h, E, k)", "Turnout, ms", "DeepSpeed, ms", "speed-up", *ours]), []
    for shape in shapes:
        layer, batch = problem(shape, tokens, dtype)
        layers = {
            "ours": sharded(layer, mesh),
            "theirs": deepspeed_twin(layer),
            "mxfp8": sharded(layer, mesh, exchange_format="mxfp8"),
        }
        ways = {key: partial(step, one, batch[dist.get_rank()]) for key, one in layers.items()}
        actual, expected = (ways[key]().float() for key in ("ours", "theirs"))
        if not (error := torch.dist(actual, expected) / expected.norm()) < TOLERANCES[dtype]:
            raise RuntimeError(f"the two layers differ by {error:.2g} at {shape}")
        seconds = medians(ways | {"alone": partial(alone, layer, batch)}, rounds)
        gains.append(seconds["theirs"] / seconds["ours"])
        cells = list(map(milliseconds, seconds.values()))
        table.add([str(shape), *cells[:2], f"{gains[-1]:.2f}×", *cells[2:]])
    return f"{table}\n\nThe geometric mean of the speed-ups is **{geometric_mean(gains):.2f}×**."


def loopback_bytes(action: Callable[[], object]) -> int:
    """What the system carried for all ranks, with TCP's own headers."""

    def counter() -> int:
        dist.barrier()
        count = int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
        dist.barrier()
        return count

    before = counter()
    action()
    return counter() - before


def bytes_table(mesh: DeviceMesh, shapes: list[Shape], tokens: int) -> str:
    table = Table(
        [
            "shape (d, E, k)",
            "DeepSpeed, MB",
            "Turnout, MB",
            "Turnout with MXFP8, MB",
            "MXFP8 bytes / bfloat16 bytes",
        ]
    )
    for d_model, _, num_experts, top_k in shapes:
        # The hidden width changes no byte, and torch's bfloat16 products crawl on many processors.
        layer, batch = problem(Shape(d_model, 2, num_experts, top_k), tokens, torch.bfloat16)
        layers = (deepspeed_twin(layer), sharded(layer, mesh), sharded(layer, mesh, exchange_format="mxfp8"))
        sizes = [
            min(loopback_bytes(partial(step, one, batch[dist.get_rank()])) for _ in range(2))
            for one in layers
        ]
        megabytes = (f"{size / 1e6:.2f}" for size in sizes)
        table.add([f"{d_model}, {num_experts}, {top_k}", *megabytes, f"{sizes[2] / sizes[1]:.3f}"])
    return str(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=Shape.parse, nargs="+", default=STANDARD_SHAPES, metavar="d,h,E,k")
    parser.add_argument("--tokens", type=int, default=1024, help="on each rank")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help=f"put the tables into {PAGE}")
    arguments = parser.parse_args()

    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.init_distributed("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with (
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere) if dist.get_rank() else nullcontext(),
    ):
        dtype = getattr(torch, arguments.dtype)
        speed = speed_table(mesh, arguments.shapes, dtype, arguments.tokens, arguments.rounds)
        versions = f"{machine.description()}, DeepSpeed {deepspeed.__version__}"
        setting = f"Measured in {arguments.dtype} on {mesh.size()} ranks. Each rank: {versions}."
        print(speed.splitlines()[-1], setting, sep="\n")
        wide = Shape(7168, 32, 8, 2)  # DeepSeek-V3's width
        sent = bytes_table(mesh, [*arguments.shapes, wide], arguments.tokens)
    if arguments.write and dist.get_rank() == 0:
        replace_section("speed", f"{speed}\n{setting}", PAGE)
        replace_section("bytes", sent, PAGE)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Time what the `MoE` layer, `watch` and `Balancer` add to the work that cannot be avoided."""

import argparse
from collections.abc import Callable
from statistics import geometric_mean

import torch
import torch.nn.functional as F

import turnout
from benchmarks import machine, tables
from benchmarks.timing import paired_ratio
from benchmarks.workload import OTHER_SHAPES, STANDARD_SHAPES, Shape
from turnout.model.decoder import Decoder
from turnout.train.config import RunConfig

JOBS = {"training on 2,048 tokens": 2048, "inference on 512 tokens": 512}


def layer_contestants(
    shape: Shape, dtype: torch.dtype, tokens: int, training: bool
) -> tuple[Callable[[], object], Callable[[], object]]:
    """The whole layer up to a finished `Record`; and the router's product, `topk` and the kernel alone."""
    moe = turnout.MoE(*shape, dtype=dtype)
    balancer = turnout.Balancer(moe)
    x, grad_y = torch.randn(2, tokens, shape.d_model).to(dtype)
    leaves = [x.requires_grad_(training), *moe.parameters()]

    @torch.set_grad_enabled(training)
    def whole() -> turnout.Record:
        with turnout.watch(moe) as seen:
            y = moe(x)
        if not training:
            return seen.record()
        torch.autograd.grad([y, balancer.loss(seen)], leaves, [grad_y, None])
        return balancer.step()

    @torch.set_grad_enabled(training)
    def bare() -> torch.Tensor:
        gates, experts = F.linear(x.float(), moe.router.weight.float()).topk(shape.top_k)
        y = turnout.apply_experts(x, experts, gates, moe.experts.w_in, moe.experts.w_out)
        if training:
            torch.autograd.grad(y, leaves, grad_y)
        return experts

    if whole().layers[0].counts != bare().flatten().bincount(minlength=shape.num_experts).tolist():
        raise SystemExit("the layer and the bare kernel chose different experts")
    return whole, bare


def step_contestants() -> tuple[Callable[[], object], Callable[[], object]]:
    """A training step of the default model, with and without `watch` and `Balancer`."""
    config, vocabulary = RunConfig(), 257
    model = Decoder(config.model, vocabulary)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)  # so that the routes stay the same
    balance = config.balance.model_dump(exclude={"custom_loss", "custom_loss_options"})
    balancer = turnout.Balancer(model, **balance)
    tokens = torch.randint(vocabulary, (config.training.batch_size, config.model.context + 1))

    def task_loss() -> torch.Tensor:
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def descend(loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.training.clip_norm)
        optimizer.step()

    def balanced() -> None:
        with turnout.watch(model) as seen:
            loss = task_loss()
        descend(loss + balancer.loss(seen))
        balancer.step()

    return balanced, lambda: descend(task_loss())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", type=Shape.parse, metavar="D,H,E,K", help="may repeat")
    parser.add_argument("--other-shapes", action="store_true", help="odd sizes and those of real models")
    parser.add_argument("--seconds", type=float, default=5, help="for each figure")
    parser.add_argument("--write", action="store_true", help=f"put the table in {tables.PAGE}")
    options = parser.parse_args()

    torch.manual_seed(0)
    columns = [(dtype, job) for dtype in ("float32", "bfloat16") for job in JOBS]
    table = tables.Table(["shape (d, h, E, k)", *(f"{dtype} {job}" for dtype, job in columns)])
    ratios = []
    for shape in options.shape or (OTHER_SHAPES if options.other_shapes else STANDARD_SHAPES):
        for dtype, job in columns:
            whole, bare = layer_contestants(shape, getattr(torch, dtype), JOBS[job], job.startswith("train"))
            ratios.append(paired_ratio(whole, bare, options.seconds))
        table.add([str(shape), *(f"{ratio:.2f}×" for ratio in ratios[-len(columns) :])])
    step = paired_ratio(*step_contestants(), 6 * options.seconds)
    summary = (
        f"The layer takes **{geometric_mean(ratios):.2f}×** as long as its bare parts in the geometric mean, "
        f"and {max(ratios):.2f}× at worst. `watch` and `Balancer` add **{step - 1:.1%}** to a training step "
        f"of the default model.\n{machine.description()}."
    )
    print(f"\n{summary}")
    if options.write:
        tables.replace_section("layer", f"{summary}\n\n{table}")


if __name__ == "__main__":
    main()

"""The default model of `turnout train` learns this project's source, once with each back end."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import turnout
from benchmarks.gpu import ROOT
from benchmarks.gpu.checks import Job
from turnout.model import Attention, Block, Decoder

# `DecoderConfig` itself needs pydantic. A test keeps these equal to its defaults.
LAYER = {"d_model": 128, "d_hidden": 128, "num_experts": 8, "top_k": 2}
ATTENTION = {"d_model": 128, "heads": 4, "d_head": 32, "kv_heads": 2}
MODEL = {"d_model": 128, "depth": 4, "context": 64, "mtp_modules": 0}


def new_block(backend: str) -> Block:
    return Block(Attention(**ATTENTION), turnout.MoE(**LAYER, backend=backend))


def jobs(device: torch.device) -> Iterator[Job]:
    steps, batch_size = (200, 32) if device.type == "cuda" else (2, 1)
    yield f"{steps} steps of the default model", partial(both_learn_alike, device, steps, batch_size)


def both_learn_alike(device: torch.device, steps: int, batch_size: int) -> str:
    lines, ends = [], []
    for backend in ("torch", "triton"):
        losses, seconds = train(backend, device, steps, batch_size)
        ends.append(fmean(losses[-max(steps // 10, 1) :]))
        lines.append(f"{backend} from {losses[0]:.3f} to {ends[-1]:.3f}, {seconds * 1e3:.1f} ms a step")
        assert ends[-1] < losses[0], lines
    assert abs(ends[0] - ends[1]) < 0.05, lines
    return "; ".join(lines)


def train(backend: str, device: torch.device, steps: int, batch_size: int) -> tuple[list[float], float]:
    """Each step's loss, and the seconds of one step after the first."""
    torch.manual_seed(0)
    config = SimpleNamespace(**MODEL, new_block=lambda layer: new_block(backend))
    model, routings = Decoder(config, 256).to(device), []
    for block in model.blocks:
        block.ffn.router.register_forward_hook(lambda _, __, routing: routings.append(routing))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.6, 0.95))
    source = b"".join(path.read_bytes() for path in sorted((ROOT / "src").rglob("*.py")))
    windows = torch.tensor(list(source), device=device).unfold(0, config.context + 1, 1)
    batches = torch.randint(len(windows), (steps, batch_size)).to(device)
    batches[-1] = batches[0]  # or a rehearsal's two losses would differ by their text more than by learning

    losses = []
    for starts in batches:
        if len(losses) == 1:
            losses[0].item()
            began = time.perf_counter()
        batch = windows[starts]
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        balance = sum(turnout.balance_loss(one.probs, one.experts) for one in routings) / len(routings)
        routings.clear()
        optimizer.zero_grad()
        (loss + 0.01 * balance).backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist(), (time.perf_counter() - began) / (steps - 1)

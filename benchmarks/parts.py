"""What each part of the decoder does to loss, speed and cache size, on real text with several seeds."""

from collections.abc import Callable, Mapping
from itertools import chain, islice
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import machine
from benchmarks.tables import Table, replace_section
from benchmarks.timing import medians
from benchmarks.trials import Trials, experiment_arguments, seeded, spread
from turnout.model import Decoder, Sampler
from turnout.train.config import Overrides, RunConfig

PAGE = Path("docs/model.md")
VOCABULARY, LONG_CONTEXT = 257, 4096
PARTS: dict[str, Overrides] = {
    "default": {},
    "latent attention": {"model": {"mixers": ["latent"]}},
    "differential attention": {"model": {"mixers": ["differential"]}},
    "differential attention, 2 heads per noise head": {
        "model": {"mixers": ["differential"], "noise_heads": 2}
    },
    "differential latent attention": {"model": {"mixers": ["differential_latent"]}},
    "a sliding window of 17 in 3 of 4 layers": {"model": {"window": 17, "global_every": 4}},
    "Mamba-2 in 3 of 4 layers": {"model": {"mixers": ["mamba2", "mamba2", "mamba2", "attention"]}},
    "4 residual streams, doubly stochastic": {"model": {"streams": 4}},
    "4 residual streams, orthogonal": {"model": {"streams": 4, "stream_mixing": "orthogonal"}},
    "one MTP module": {"model": {"mtp_modules": 1}},
    "MXFP8 matmuls, emulated": {"training": {"product_format": "mxfp8"}},
}


@torch.no_grad()
def cache_bytes(model: Decoder) -> int:
    cache = model.new_cache(LONG_CONTEXT)
    model(torch.zeros(1, LONG_CONTEXT, dtype=torch.int64), cache=cache)
    if cache.nbytes != (expected := model.config.cache_bytes(LONG_CONTEXT, torch.float32)):
        raise SystemExit(f"the cache holds {cache.nbytes} bytes, and the formula says {expected}")
    return cache.nbytes


def decoding(model: Decoder) -> Callable[[], object]:
    """One context of tokens, a pass for each. The weights are new, which does not change the work."""
    return lambda: list(islice(Sampler(model)([0]), model.config.context))


def parts_table(trials: Trials, runs: Mapping[str, list[RunConfig]]) -> Table:
    firsts = {name: own[0] for name, own in runs.items()}
    models = {name: Decoder(run.model, VOCABULARY).eval() for name, run in firsts.items()}
    step_seconds = trials.seconds_per_step(firsts, 21)
    decoding_seconds = medians({name: decoding(model) for name, model in models.items()}, 7)
    speeds = ["training, tokens/s", "decoding, tokens/s", f"cache at {LONG_CONTEXT:,} tokens, MiB"]
    table = Table(["option", "active parameters", "validation loss", "change in loss", *speeds])
    default_loss = fmean(trials[run].loss for run in runs["default"])
    for name, run in firsts.items():
        outcomes = [trials[one] for one in runs[name]]
        table.add(
            [
                name,
                f"{run.model.parameters(VOCABULARY, active=True) / 1e6:.2f}M",
                spread(outcomes, lambda one: one.loss, 3),
                f"{fmean(one.loss for one in outcomes) - default_loss:+.3f}" if name != "default" else "",
                f"{round(run.training.batch_size * run.model.context / step_seconds[name], -2):,.0f}",
                f"{round(run.model.context / decoding_seconds[name], -1):,.0f}",
                f"{cache_bytes(models[name]) / 2**20:.2f}",
            ]
        )
    return table


def main() -> None:
    arguments = experiment_arguments(__doc__, Path("runs/parts.jsonl"), PAGE)
    trials = Trials(arguments.text, arguments.store)
    runs = {name: seeded(settings, arguments.steps, arguments.seeds) for name, settings in PARTS.items()}
    trials.run(chain(*zip(*runs.values(), strict=True)), arguments.processes)
    table = parts_table(trials, runs)
    if arguments.write:
        replace_section("parts", f"{table}\n\n{machine.description()}.", PAGE)


if __name__ == "__main__":
    main()

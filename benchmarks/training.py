"""Training by the clock.

python -m benchmarks.training step                 # a whole step at depth 8, beside the dense rate
python -m benchmarks.training recipes [TEXT]       # `--preset fast` in the default recipe's time
python -m benchmarks.training sparsity [TEXT]      # `fast` beside `fast-dense`, for equal minutes

Without TEXT they read the source of Python's standard library, with every 20th file held out.
"""

import argparse
import multiprocessing
import sysconfig
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

import turnout
from benchmarks import machine
from benchmarks.tables import Table
from benchmarks.timing import medians
from turnout.experiment import opened_run
from turnout.plan.probes import matmul_probes
from turnout.train.data import Sources
from turnout.train.job import Spread
from turnout.train.run import Start
from turnout.train.settings import parse_assignments
from turnout.train.utilization import flops_per_token

_LEFT_OUT = {"site-packages", "test", "tests", "idle_test", "encodings"}  # the last is generated tables
_QUIET = {"eval_every": 10**9, "save_every": 10**9, "final_eval_tokens": 1 << 18}
# For ten minutes on one core: what both models share, and the best shape that was found for each.
_LONG_RUN = {"batch_size": 64, "learning_rate": 0.01, "weight_decay": 0.05, "beta1": 0.85, "depth": 4}
_LONG_RUN |= {"muon_momentum": 0.93, "muon_ns_steps": 3}
_SPARSE, _DENSE = {"num_experts": 32, "top_k": 4, "d_hidden": 48}, {"d_hidden": 128}


def write_python_source(folder: Path) -> Path:
    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in sorted(root.rglob("*.py")) if not _LEFT_OUT & set(file.relative_to(root).parts)]
    folder.mkdir()
    for name, is_held_out in (("train.txt", False), ("val.txt", True)):
        chosen = (file for number, file in enumerate(files) if (number % 20 == 10) == is_held_out)
        (folder / name).write_bytes(b"".join(map(Path.read_bytes, chosen)))
    return folder


def trained(text: Path, preset: str | None, settings: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        return turnout.train_model(text, out, preset=preset, settings=settings).metrics


def step(text: Path, options: argparse.Namespace) -> None:
    table, probes = Table(["preset", "ms a step", "share of the dense rate"]), matmul_probes(torch.float32)
    for preset in (None, "fast"):
        values = {"depth": 8} | options.settings
        with (
            tempfile.TemporaryDirectory() as out,
            opened_run(Path(out), Sources([text]), values, Start(Spread()), preset=preset) as run,
        ):
            numbers, config = iter(range(1, 100)), run.state.config
            ways = {"step": lambda: run.trainer.step(next(numbers)), **probes.ways}  # noqa: B023
            seconds = medians(ways, rounds=15)
        rate = (
            flops_per_token(run.trainer.model, config.model.context)
            * config.tokens_per_step
            / seconds["step"]
        )
        share = rate / probes.best_rate(seconds)
        table.add([preset or "none", f"{seconds['step'] * 1e3:.0f}", f"{share:.0%}"])


def recipes(text: Path, options: argparse.Namespace) -> None:
    """They take turns, and both validate and save as they do by default."""
    table = Table(["seed", "default: loss", "seconds", "`fast`: loss", "seconds", "steps"])
    for seed in range(options.seeds):
        default = trained(text, None, {"seed": seed})
        fast = trained(text, "fast", {"seed": seed} | options.settings)
        cells = (
            cell
            for run in (default, fast)
            for cell in (f"{run['final_val_loss']:.3f}", f"{run['seconds']:.0f}")
        )
        table.add([str(seed), *cells, str(fast["step"])])


def sparsity(text: Path, options: argparse.Namespace) -> None:
    """The two runs of a seed go side by side, on half the threads each, so that noise falls on both."""
    table, losses = Table(["seed", "preset", "validation loss", "seconds", "tokens"]), []
    with multiprocessing.get_context("spawn").Pool(
        2, torch.set_num_threads, (max(torch.get_num_threads() // 2, 1),)
    ) as pool:
        for seed in range(options.seeds):
            common = _QUIET | _LONG_RUN | {"seed": seed, "minutes": options.minutes}
            runs = {
                "fast": common | _SPARSE | options.settings,
                "fast-dense": common | _DENSE | options.dense_settings,
            }
            results = pool.starmap(trained, [(text, *run) for run in runs.items()], chunksize=1)
            losses.append([run["final_val_loss"] for run in results])
            for preset, run in zip(runs, results, strict=True):
                figures = f"{run['final_val_loss']:.4f}", f"{run['seconds']:.0f}", f"{run['tokens']:,}"
                table.add([str(seed), preset, *figures])
    gains = [dense - sparse for sparse, dense in losses]
    print(f"\nThe MoE gains {fmean(gains):.4f}" + (f" ± {stdev(gains):.4f}" if gains[1:] else "") + " nats.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["step", "recipes", "sparsity"])
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for `fast`")
    parser.add_argument(
        "--set-dense", action="append", default=[], metavar="KEY=VALUE", help="for `fast-dense`"
    )
    options = parser.parse_args()
    options.settings, options.dense_settings = map(parse_assignments, (options.set, options.set_dense))
    with tempfile.TemporaryDirectory() as scratch:
        text = options.text or write_python_source(Path(scratch, "python"))
        {"step": step, "recipes": recipes, "sparsity": sparsity}[options.kind](text, options)
    print(f"\n{machine.description()}")


if __name__ == "__main__":
    main()

"""Balancers, coefficients, capacities, presets and a dense twin, trained on real text with several seeds."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import machine
from benchmarks.tables import Table, replace_section
from benchmarks.trials import Trials, experiment_arguments, seeded, spread
from turnout.train.config import Overrides, RunConfig
from turnout.train.presets import BALANCERS, PRESETS, with_presets

PAGE = Path("docs/choosing.md")
# Both have the same active width.
SHAPES = {"2 of 8": {}, "8 of 128": {"num_experts": 128, "top_k": 8, "d_hidden": 32}}
COEFFICIENTS, CAPACITY_FACTORS = (0.0, 0.001, 0.01, 0.1), (1.0, 1.25, None)


class Experiment:
    def __init__(self, trials: Trials, seeds: int, steps: int) -> None:
        self._trials, self._seeds, self._steps = trials, seeds, steps
        self.balancers = {
            (shape, name): self._runs(with_presets({"model": model}, balancer=name))
            for (shape, model), name in product(SHAPES.items(), BALANCERS)
        }
        with_sigmoid = {"model": SHAPES["8 of 128"] | {"router": "sigmoid"}}
        self.balancers["8 of 128", "bias, sigmoid router"] = self._runs(
            with_presets(with_sigmoid, balancer="bias")
        )
        self.presets = {"default": self.balancers["2 of 8", "loss"]} | {
            name: self._runs(with_presets({}, preset=name)) for name in PRESETS if "fast" not in name
        }
        self.sweep = {
            (coefficient, factor): self._runs(
                {"model": {"capacity_factor": factor}, "balance": {"coefficient": coefficient}}, steps // 3
            )
            for coefficient, factor in product(COEFFICIENTS, CAPACITY_FACTORS)
        }

    def _runs(self, settings: Overrides, steps: int | None = None) -> list[RunConfig]:
        return seeded(settings, steps or self._steps, self._seeds)

    def all_runs(self) -> Iterator[RunConfig]:
        for part in (self.balancers, self.presets, self.sweep):
            for runs in part.values():
                yield from runs

    def balancer_table(self) -> Table:
        loads = [
            "max/mean on validation text",
            "max/mean relative to random routing",
            "max/mean on training text",
            "max/mean in one batch",
        ]
        table = Table(["experts per token", "balancer", "validation loss", *loads, "unused experts"])
        for (shape, name), runs in self.balancers.items():
            model, outcomes = runs[0].model, [self._trials[run] for run in runs]
            sizes = (model.num_experts, model.top_k, model.moe_layers)
            by_chance = unbiased_max_load(outcomes[0].tokens, *sizes)
            if name == next(iter(BALANCERS)):
                in_batch = unbiased_max_load(runs[0].training.batch_size * model.context, *sizes)
                cells = (f"{load:.2f}" for load in (by_chance, 1, by_chance, in_batch))
                table.add([shape, "random routing", "", *cells, ""])
            table.add(
                [
                    shape,
                    name,
                    spread(outcomes, lambda one: one.loss, 3),
                    spread(outcomes, lambda one: max(one.loads, default=1)),
                    f"{fmean(max(one.loads) for one in outcomes) / by_chance:.2f}",
                    spread(outcomes, lambda one: max(one.training_text_loads)),
                    spread(outcomes, lambda one: one.batch_max_load),
                    spread(outcomes, lambda one: one.unused, 1),
                ]
            )
        return table

    def sweep_table(self) -> Table:
        table = Table(["coefficient", "capacity factor", "validation loss", "dropped choices, %", "max/mean"])
        for (coefficient, factor), runs in self.sweep.items():
            table.add([f"{coefficient:g}", f"{factor:g}" if factor else "dropless", *self._figures(runs)])
        return table

    def preset_table(self) -> Table:
        table = Table(
            [
                "preset",
                "total parameters",
                "active parameters",
                "validation loss",
                "dropped choices, %",
                "max/mean",
            ]
        )
        for name, runs in self.presets.items():
            sizes = (f"{runs[0].model.parameters(257, active=active) / 1e6:.2f}M" for active in (False, True))
            loss, *routing = self._figures(runs)
            table.add([name, *sizes, loss, *(routing if runs[0].model.moe_layers else ["", ""])])
        return table

    def _figures(self, runs: Sequence[RunConfig]) -> list[str]:
        outcomes = [self._trials[run] for run in runs]
        return [
            spread(outcomes, lambda one: one.loss, 3),
            spread(outcomes, lambda one: 100 * one.dropped_share, 1),
            spread(outcomes, lambda one: max(one.loads, default=1)),
        ]

    def twin_table(self) -> Table:
        """The dense twin also gets a whole schedule that fills the MoE's time."""
        sparse, dense = self.presets["default"], self.presets["dense"]
        seconds = self._trials.seconds_per_step({"MoE": sparse[0], "dense": dense[0]}, self._steps // 2)
        longer = round(self._steps * seconds["MoE"] / seconds["dense"])
        rows = {
            "MoE": (sparse, seconds["MoE"]),
            "dense, for the same steps": (dense, seconds["dense"]),
            "dense, for the same time": (
                self._runs(with_presets({}, preset="dense"), longer),
                seconds["dense"],
            ),
        }
        thirds = ["validation loss at ⅓ of the steps", "validation loss at ⅔", "final validation loss"]
        table = Table(["model", "steps", "seconds", *thirds])
        for name, (runs, per_step) in rows.items():
            outcomes, steps = list(map(self._trials.with_curve, runs)), runs[0].training.steps
            losses = (spread(outcomes, lambda one, third=third: one.curve[third], 3) for third in range(3))
            table.add([name, str(steps), f"{steps * per_step:.0f}", *losses])
        return table


@cache
def unbiased_max_load(tokens: int, num_experts: int, top_k: int, layers: int) -> float:
    """The worst layer's max/mean when every token takes k experts at random: the mean of 20 draws."""
    generator, peaks = np.random.default_rng(0), []
    for _ in range(20 * layers):
        chosen = generator.random((tokens, num_experts), np.float32).argpartition(top_k - 1)[:, :top_k]
        peaks.append(np.bincount(chosen.ravel()).max() * num_experts / chosen.size)
    return float(np.reshape(peaks, (-1, layers)).max(1).mean())


def main() -> None:
    arguments = experiment_arguments(__doc__, Path("runs/balancing.jsonl"), PAGE)
    trials = Trials(arguments.text, arguments.store)
    experiment = Experiment(trials, arguments.seeds, arguments.steps)
    sections = {"twin": f"{experiment.twin_table()}\n\n{machine.description()}."}
    trials.run(experiment.all_runs(), arguments.processes)
    for name in ("balancer", "sweep", "preset"):
        print()
        sections[name] = str(getattr(experiment, f"{name}_table")())
    for name, text in sections.items() if arguments.write else ():
        replace_section(name, text, PAGE)


if __name__ == "__main__":
    main()

"""One training run of an experiment, and a store of them that survives an interruption."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import fmean, median, stdev

import torch

from benchmarks.timing import interleaved
from turnout.data.perplexity import evaluate
from turnout.data.tokenizers import tokenizer_named
from turnout.model.decoder import Decoder
from turnout.record.record import Record
from turnout.train.config import Overrides, RunConfig, merged, new_config
from turnout.train.data import Sources, TrainingData
from turnout.train.trainer import Trainer

LAST_STEPS = 100


@dataclass(frozen=True)
class Outcome:
    """Lists of loads have each layer's max/mean. A batch's is the worst layer's, over the last steps."""

    loss: float
    tokens: int
    loads: list[float]
    unused: int
    dropped_share: float
    training_text_loads: list[float]  # on as many tokens as the validation text has
    batch_max_load: float
    curve: list[float]  # the validation loss at each check


def experiment_arguments(description: str, store: Path, page: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=RunConfig().training.steps)
    parser.add_argument("--processes", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--store", type=Path, default=store, help="finished runs; delete it when the code changes"
    )
    parser.add_argument("--write", action="store_true", help=f"put the tables into {page}")
    return parser.parse_args()


def seeded(settings: Overrides, steps: int, seeds: int) -> list[RunConfig]:
    trainings = ({"steps": steps, "device": "cpu", "seed": seed} for seed in range(seeds))
    return [new_config(merged(settings, {"training": training})) for training in trainings]


def spread(outcomes: Sequence[Outcome], figure: Callable[[Outcome], float], digits: int = 2) -> str:
    values = list(map(figure, outcomes))
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if values[1:] else "")


def run_trial(text: Path, config: RunConfig, *, checks: int = 1) -> Outcome:
    """It trains as `turnout train` does, and validates `checks` times on the whole validation text."""
    training, trainer = config.training, _new_trainer(text, config)
    curve, batches = [], []
    for step in range(1, training.steps + 1):
        batches = [*batches[1 - LAST_STEPS :], trainer.step(step).record]
        if step * checks // training.steps > len(curve):
            validation = trainer.validate(training.final_eval_tokens)
            curve.append(validation.loss.mean)
    tokens, record = validation.loss.tokens, validation.record
    on_training_text = evaluate(
        trainer.model,
        trainer.data.training,
        context=config.model.context,
        batch_size=training.batch_size,
        max_tokens=tokens,
    )

    return Outcome(
        loss=validation.loss.mean,
        tokens=tokens,
        loads=_loads(record),
        unused=sum(layer.unused for layer in record.layers),
        dropped_share=record.dropped_share,
        training_text_loads=_loads(on_training_text.record),
        batch_max_load=fmean(max(_loads(batch), default=1) for batch in batches),
        curve=curve,
    )


def _new_trainer(text: Path, config: RunConfig) -> Trainer:
    tokenizer = tokenizer_named(config.training.tokenizer)
    data = TrainingData.read(Sources([text]), tokenizer)
    torch.manual_seed(config.training.seed)
    return Trainer(Decoder(config.model, tokenizer.vocabulary), config, data)


def _loads(record: Record) -> list[float]:
    return [layer.max_load for layer in record.layers]


class Trials:
    """Outcomes by their settings, in a file of JSON lines. A trial that is there is not run again."""

    def __init__(self, text: Path, file: Path) -> None:
        self._text, self._file = text, file
        lines = file.read_text().splitlines() if file.exists() else []
        self._known = {row["key"]: Outcome(**row["outcome"]) for row in map(json.loads, lines)}

    def __getitem__(self, config: RunConfig) -> Outcome:
        return self._known[self._key(config)]

    def run(self, configs: Iterable[RunConfig], processes: int) -> None:
        """Side by side, on one thread each."""
        pending = {key: config for config in configs if (key := self._key(config)) not in self._known}
        with multiprocessing.get_context("spawn").Pool(processes, torch.set_num_threads, (1,)) as pool:
            outcomes = pool.imap(partial(run_trial, self._text), pending.values())
            for done, (key, outcome) in enumerate(zip(pending, outcomes, strict=True), start=1):
                self._keep(key, outcome)
                print(f"{done} of {len(pending)} runs", file=sys.stderr, flush=True)

    def seconds_per_step(self, configs: Mapping[str, RunConfig], steps: int) -> dict[str, float]:
        """They take turns step by step: whole runs in turn differ more by noise than by model."""

        def stepper(config: RunConfig) -> Callable[[], object]:
            trainer, numbers = (
                _new_trainer(self._text, config),
                cycle(range(1, config.training.steps + 1)),
            )
            return lambda: trainer.step(next(numbers))

        times = interleaved({name: stepper(config) for name, config in configs.items()}, steps)
        return {name: median(seconds) for name, seconds in times.items()}

    def with_curve(self, config: RunConfig) -> Outcome:
        """With three validations. It also serves as the plain trial."""
        key = self._key(config)
        if key not in self._known or len(self._known[key].curve) == 1:
            self._keep(key, run_trial(self._text, config, checks=3))
        return self._known[key]

    def _key(self, config: RunConfig) -> str:
        return f"{self._text.name} {config.model_dump_json()}"

    def _keep(self, key: str, outcome: Outcome) -> None:
        self._known[key] = outcome
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a") as file:
            file.write(json.dumps({"key": key, "outcome": asdict(outcome)}) + "\n")

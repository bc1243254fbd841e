"""`train_model`: what `turnout train` does, as a function with a callback."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from turnout._output import check_outside
from turnout._plugins import import_plugin, is_plugin
from turnout.loading import open_model
from turnout.model.config import DecoderConfig
from turnout.report.page import write_report
from turnout.saved.models import Loading
from turnout.train.checkpoint import Checkpoint
from turnout.train.config import merged
from turnout.train.data import Sources
from turnout.train.folder import RunFolder
from turnout.train.job import Spread
from turnout.train.metrics import read_metrics
from turnout.train.run import Run, Start, new_run, resumed_run
from turnout.train.settings import combined, read_settings

Location = str | PathLike[str]


@dataclass(frozen=True)
class TrainingResult:
    """A finished run.

    Attributes:
        model: the trained model, in evaluation mode.
        metrics: the last step's, as the callback gets them. `final_val_loss` is the one to compare.
    """

    model: nn.Module
    metrics: dict[str, float]


def train_model(
    texts: Location | Sequence[Location],
    out: Location,
    *,
    validation: Location | Sequence[Location] = (),
    preset: str | None = None,
    balancer: str | None = None,
    config: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, float]], object] | None = None,
    text_field: str | None = None,
    init_from: Location | None = None,
    resume: bool = False,
    overwrite: bool = False,
    expert_parallel: int = 1,
    trust_remote_code: bool = False,
) -> TrainingResult:
    """Train a language model into the folder `out`. The keywords are as in `turnout train`.

    Args:
        settings: values by the keys of `--set`, such as {"top_k": 4, "minutes": 10}.
        callback: it gets each step's metrics as a flat dict of numbers, so it may be `wandb.log`. Under
            torchrun only rank 0 calls it. An exception stops the run at its last checkpoint.
    """
    sources = Sources(_paths(texts), _paths(validation), text_field=text_field)
    start = Start(Spread(expert_parallel), overwrite=overwrite, trust_remote_code=trust_remote_code)
    options: dict[str, Any] = {"preset": preset, "config": config, "init_from": init_from, "resume": resume}
    with opened_run(Path(out), sources, settings or {}, start, balancer=balancer, **options) as run:
        for row in run.train():
            if callback and run.is_first:
                callback(row.flat())
        with run.job.ranks.together():
            if run.is_first:
                write_report(run.folder)
        last = run.job.ranks.gather(_last_metrics(run) if run.is_first else {})[0]
    return TrainingResult(run.trainer.model.eval(), last)


def _paths(given: Location | Sequence[Location]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | PathLike) else list(map(Path, given))


def _last_metrics(run: Run) -> dict[str, float]:
    return max(read_metrics(run.folder.metrics), key=lambda row: row.step).flat()


@contextmanager
def opened_run(
    out: Path,
    sources: Sources,
    values: Mapping[str, Any],
    start: Start,
    *,
    preset: str | None = None,
    balancer: str | None = None,
    config: Location | None = None,
    init_from: Location | None = None,
    resume: bool = False,
) -> Iterator[Run]:
    """Start or resume the run that these flags describe. `values` are single settings, by their keys."""
    if resume and start.overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it: pass one of them")
    if init_from and preset:
        raise ValueError("--init-from loads a model and --preset makes a new one: pass one of them")
    if init_from and resume:
        raise ValueError("--resume continues the run's own model: leave --init-from out")
    from_file = read_settings(Path(config)) if config else {}
    if config and Path(config).suffix.lower() == ".json":
        if preset and from_file.get("model", {}).keys() >= DecoderConfig.model_fields.keys():
            raise ValueError(f"{config} holds every setting, so --preset would change nothing: use --set")
        if init_from:  # a run's config.json names a tokenizer, but the model brings its own
            training = {
                key: value for key, value in from_file.get("training", {}).items() if key != "tokenizer"
            }
            from_file = {**from_file, "training": training}
    saved = Checkpoint.open(out).state.config.model_dump() if resume else None
    overrides = combined(from_file, values, preset=preset, balancer=balancer, saved=saved)
    optimizer = merged(saved or {}, overrides)["training"].get("optimizer")
    if optimizer != "muon" and (key := next((key for key in values if "muon_" in key), None)):
        raise ValueError(f"{key} has no effect without optimizer=muon")

    # To name a class is consent to import it. A file may be somebody else's.
    for section, key in (("model", "router"), ("balance", "custom_loss")):
        name = overrides[section].get(key, (saved or {}).get(section, {}).get(key))
        if isinstance(name, str) and is_plugin(name):
            has_consent = start.trust_remote_code or name in values.values()
            import_plugin(name, has_consent=has_consent, source=str(config or out))

    check_outside(out, *[str(init_from)] * bool(init_from))
    folder, loading = RunFolder(out), Loading("cpu", trust_remote_code=start.trust_remote_code)
    origin = open_model(str(init_from), loading) if init_from else None
    with (
        resumed_run(folder, sources, overrides, start)
        if resume
        else new_run(folder, sources, overrides, start, origin) as run
    ):
        try:
            yield run
        except FloatingPointError:
            if run.is_first and not run.replaced:
                write_report(run.folder)
            raise

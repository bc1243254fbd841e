"""Starting and resuming a run of `turnout train`."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from turnout._files import write_text
from turnout._output import check_space, writable_folder
from turnout._plugins import is_plugin
from turnout.data.text import domain_names, path_of, uri_of
from turnout.model.running import use_backend
from turnout.model.sizes import active_parameters, parameters
from turnout.model.tensors import materialized
from turnout.parallel import initialize
from turnout.saved.devices import check_fits
from turnout.saved.models import Loading, SavedModel
from turnout.train.checkpoint import Checkpoint, RunState, save_checkpoint
from turnout.train.config import Overrides, RunConfig, new_config, resumed_config, with_training
from turnout.train.data import Sources, TrainingData
from turnout.train.folder import RunFolder
from turnout.train.init_from import fill, model_to_train, settings_from, zero_outputs
from turnout.train.job import Job, Spread, joined
from turnout.train.loop import Loop, claim
from turnout.train.metrics import StepMetrics
from turnout.train.trainer import Trainer
from turnout.train.utilization import dense_rate, flops_per_token

_CHECKPOINT_BYTES = 12  # for a parameter: itself and AdamW's two moments, in float32
_TIMED_STEPS = 200  # the last ones, whose pace tells how many fit into a budget of minutes


@dataclass(frozen=True)
class Start:
    """The options of one start of a run, which it does not store."""

    spread: Spread
    overwrite: bool = False
    trust_remote_code: bool = False
    backend: str = "auto"


class Run(Loop[RunState, Trainer]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        training, device = self.trainer.training, self.trainer.device
        rate = (
            dense_rate(device, getattr(torch, training.dtype), torch.get_num_threads()) * self.job.ranks.size
        )
        self._best_tokens_per_second = rate / flops_per_token(
            self.trainer.model, self.state.config.model.context
        )
        self._first_step, self._beginnings = self.state.step + 1, deque[float](maxlen=_TIMED_STEPS + 1)

    def description(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "total_parameters": parameters(trainer.model),
            "active_parameters": active_parameters(trainer.model),
            "training_tokens": trainer.windows.tokens,
            "validation_tokens": {name: len(tokens) - 1 for name, tokens in trainer.data.validation.items()},
            "device": str(trainer.device),
            "backend": trainer.backend(),
            "ranks": self.job.ranks.size,
            "expert_parallel": self.job.spread.ranks,
        }

    def _describe(self) -> None:
        write_text(self.folder.config, self.state.config.model_dump_json(indent=2) + "\n")

    def _write_checkpoint(self) -> None:
        save_checkpoint(self.folder.checkpoint, self.state, self.trainer.model, self.trainer.optimizer)

    def _after_saving(self) -> None:
        training = self.trainer.training
        if not (self.state.step and (training.minutes or training.keep_checkpoints)):
            return
        with self.job.ranks.together():
            if self.is_first:
                self._describe()  # under a budget of minutes, `steps` has changed
            if self.is_first and training.keep_checkpoints and self.state.step >= self._first_step:
                self.folder.keep_checkpoint(self.state.step, training.keep_checkpoints)

    def _plan(self, step: int, seconds: float) -> None:
        if (minutes := self.trainer.training.minutes) is None:
            return
        ranks, times = self.job.ranks, self._beginnings
        seconds = float(ranks.sum(torch.tensor(seconds * ranks.is_first, dtype=torch.float64)))
        if step > self._first_step:  # the first one compiles and tunes
            times.append(seconds)
        left = 60 * minutes - seconds
        if len(times) > 1:
            remaining = round(left * (len(times) - 1) / (times[-1] - times[0]))
        else:
            remaining = max(self.trainer.training.steps - step + 1, step + 1) if left > 0 else 1
        config = with_training(self.state.config, steps=step - 1 + max(remaining, 1))
        self.state, self.trainer.training = self.state.model_copy(update={"config": config}), config.training

    def _completed(self, row: StepMetrics) -> StepMetrics:
        training = self.trainer.training
        more = {
            "tokens": row.step * self.state.config.tokens_per_step,
            "mfu": round(row.tokens_per_second / self._best_tokens_per_second, 5),
            "val_bits_per_byte": self.trainer.bits_per_byte(row.val_loss, training.eval_tokens),
            "final_val_bits_per_byte": self.trainer.bits_per_byte(
                row.final_val_loss, training.final_eval_tokens
            ),
        }
        return row.model_copy(update=more)


@contextmanager
def new_run(
    folder: RunFolder, sources: Sources, overrides: Overrides, start: Start, origin: SavedModel | None = None
) -> Iterator[Run]:
    """Start a run. Nothing is written until the settings and the text have proved usable."""
    config = new_config(settings_from(origin, overrides) if origin else overrides)
    with joined(config.training.device, start.spread.checked(config)) as job, ExitStack() as stack:
        with job.ranks.together():
            folder.check_free(overwrite=start.overwrite)
            source = model_to_train(config, origin, start.trust_remote_code)
            _check_memory(config, source, job)
            source.check_output(folder.path, _disk_bytes(config, source))
            sources = sources.with_splits_found()
            data = TrainingData.read(sources, source.tokenizer, writable_folder(folder.path))
        if len(set(job.ranks.gather(data.fingerprint))) > 1:
            raise ValueError("the ranks read different texts: every machine needs the same files")
        use_backend(model := source.trainable_meta_model(), start.backend, job.device)
        if origin:
            fill(model, origin, job.device)
        job.spread_experts(model, config)
        if not origin:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(config.training.seed)
                initialize(model, job.device)
            if config.training.zero_init_outputs:
                zero_outputs(model)
        job.place_experts(model)
        state = RunState(
            config=config,
            **_stored(sources),
            text_fingerprint=data.fingerprint,
            tokenizer=source.tokenizer.saved,
            changes=source.changes,
        )
        trainer = stack.enter_context(closing(Trainer(model, config, data)))
        replaced = claim(folder, job, stack, overwrite=start.overwrite)
        run = Run(folder.successor if replaced else folder, state, trainer, job, replaced)
        with job.ranks.together():
            if run.is_first:
                source.save_all_but_weights(run.folder.transformers, model, {})
        if not replaced:
            run.save()
        yield run


@contextmanager
def resumed_run(folder: RunFolder, sources: Sources, overrides: Overrides, start: Start) -> Iterator[Run]:
    """Resume a run from its checkpoint. Settings and text that are not given again stay as they were."""
    planned = resumed_config(Checkpoint.open(folder.path).state.config, overrides)
    with joined(planned.training.device, start.spread.checked(planned)) as job, ExitStack() as stack:
        with job.ranks.together():
            if job.ranks.is_first:
                stack.enter_context(folder.locked())
        with job.ranks.together():
            checkpoint = Checkpoint.open(folder.path)  # again, now that no other run can change it
            state = checkpoint.state
            config = _with_new_length(state, resumed_config(state.config, overrides))
            # The user has consented to any router by now.
            is_trusted = start.trust_remote_code or is_plugin(config.model.router)
            source = checkpoint.saved_model(str(folder.path), Loading("cpu", trust_remote_code=is_trusted))
            if config.training.steps > state.step:
                check_space(folder.path, _CHECKPOINT_BYTES * source.parameters_per_rank(1))
            sources = _resumed_sources(state, sources)
            config = _with_renamed_domains(config, state, sources)
            data = TrainingData.read(sources, source.tokenizer, writable_folder(folder.path))
            if data.fingerprint != state.text_fingerprint:
                raise ValueError("cannot resume: the text differs from the one that this run began with")
        model = source.trainable_meta_model()
        use_backend(model, start.backend, job.device)
        model = materialized(job.spread_experts(model, config), job.device)
        job.place_experts(model)
        trainer = stack.enter_context(closing(Trainer(model, config, data)))
        checkpoint.restore(model, trainer.optimizer)
        run = Run(folder, state.model_copy(update={"config": config, **_stored(sources)}), trainer, job)
        if job.ranks.any(run.state != state):
            run.save()  # or a crash before the next save would undo the changes
        yield run


def _with_new_length(state: RunState, config: RunConfig) -> RunConfig:
    """Check that a changed budget leaves something to do."""
    old, new = state.config.training, config.training
    if new.minutes and new.minutes != old.minutes:
        if 60 * new.minutes <= state.seconds:
            raise ValueError(
                f"the run has taken {state.seconds / 60:.3g} minutes already: --minutes must be higher"
            )
        return with_training(
            config, steps=max(math.ceil(state.step * 60 * new.minutes / (state.seconds or 1)), state.step + 1)
        )
    if new.steps != old.steps and new.steps <= state.step:
        flag = "--tokens" if new.tokens else "--steps"
        raise ValueError(f"the run has taken {state.step} steps already: {flag} must be higher")
    return config


def _stored(sources: Sources) -> dict[str, Any]:
    paths = {"text": sources.texts, "validation": sources.validation, "left_out": sources.left_out}
    return {f"{kind}_uris": list(map(uri_of, found)) for kind, found in paths.items()} | {
        "text_field": sources.text_field
    }


def _resumed_sources(state: RunState, given: Sources) -> Sources:
    """Take the run's own files, unless they are named again because they have moved."""
    moves = list(zip(map(path_of, state.text_uris), given.texts, strict=False))

    def now_at(uri: str) -> Path:
        path = path_of(uri)
        return next((new / path.relative_to(old) for old, new in moves if path.is_relative_to(old)), path)

    return Sources(
        given.texts or _existing(list(map(path_of, state.text_uris))),
        given.validation or _existing(list(map(now_at, state.validation_uris))),
        list(map(now_at, state.left_out_uris)),
        given.text_field or state.text_field,
        state.json_as_text,
    )


def _with_renamed_domains(config: RunConfig, state: RunState, sources: Sources) -> RunConfig:
    """Let each weight follow its domain, whose name is that of a file that may have been renamed."""
    if not (config.training.domain_weights and state.text_uris):
        return config
    names = dict(
        zip(domain_names(list(map(path_of, state.text_uris))), domain_names(sources.texts), strict=False)
    )
    weights = {names.get(name, name): weight for name, weight in config.training.domain_weights.items()}
    return with_training(config, domain_weights=weights)


def _existing(paths: list[Path]) -> list[Path]:
    if missing := next((path for path in paths if not path.exists()), None):
        raise FileNotFoundError(f"the run's text {missing} does not exist: if it has moved, name it again")
    return paths


def _disk_bytes(config: RunConfig, source: SavedModel) -> int:
    """Count the bytes of the last checkpoint, of the one that stays until it is complete, and of copies."""
    training, count = config.training, source.parameters_per_rank(1)
    saves = math.inf if training.minutes else -(-training.steps // training.save_every)
    copies = int(min(training.keep_checkpoints, saves))
    return count * (_CHECKPOINT_BYTES * (1 + copies) + (_CHECKPOINT_BYTES if saves > 1 else 4))


def _check_memory(config: RunConfig, source: SavedModel, job: Job) -> None:
    """Raise if float32 weights, gradients and AdamW moments, or a micro-batch's activations, cannot fit."""
    count, training = source.parameters_per_rank(job.spread.ranks), config.training
    check_fits(16 * count, job.device, f"training {count:,} parameters")
    tokens = -(-training.batch_size // job.ranks.size) * config.model.context
    values = tokens * source.activations_per_token(training.activation_checkpointing)
    check_fits(4 * values, job.device, f"a micro-batch of {tokens:,} tokens")

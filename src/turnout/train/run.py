"""Starting and resuming a run of `turnout train`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from turnout._files import write_text
from turnout._output import check_space, writable_folder
from turnout.data.corpus import Corpus
from turnout.data.text import check_field, find_domains, path_of, uri_of
from turnout.model.running import use_backend
from turnout.model.sizes import active_parameters, parameters
from turnout.model.tensors import materialized
from turnout.parallel import initialize
from turnout.saved.devices import check_fits
from turnout.saved.models import Loading, SavedModel
from turnout.train.checkpoint import Checkpoint, RunState, save_checkpoint
from turnout.train.config import Overrides, RunConfig, new_config, resumed_config
from turnout.train.folder import RunFolder
from turnout.train.init_from import fill, model_to_train, settings_from
from turnout.train.job import Job, Spread, joined
from turnout.train.loop import Loop, claim
from turnout.train.trainer import Trainer

_CHECKPOINT_BYTES = 12  # for a parameter: itself and AdamW's two moments, in float32


class Run(Loop[RunState, Trainer]):
    def description(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "total_parameters": parameters(trainer.model),
            "active_parameters": active_parameters(trainer.model),
            "training_tokens": trainer.windows.tokens,
            "device": str(trainer.device),
            "backend": trainer.backend(),
            "ranks": self.job.ranks.size,
            "expert_parallel": self.job.spread.ranks,
        }

    def _describe(self) -> None:
        write_text(self.folder.config, self.state.config.model_dump_json(indent=2) + "\n")

    def _write_checkpoint(self) -> None:
        save_checkpoint(self.folder.checkpoint, self.state, self.trainer.model, self.trainer.optimizer)


@contextmanager
def new_run(
    folder: RunFolder,
    texts: Sequence[Path],
    text_field: str | None,
    overrides: Overrides,
    spread: Spread,
    *,
    overwrite: bool,
    origin: SavedModel | None = None,
    trust_remote_code: bool = False,
    backend: str = "auto",
) -> Iterator[Run]:
    """Start a run. Nothing is written until the settings and the text have proved usable."""
    config = new_config(settings_from(origin, overrides) if origin else overrides)
    with joined(config.training.device, spread.checked(config)) as job, ExitStack() as stack:
        with job.ranks.together():
            folder.check_free(overwrite=overwrite)
            source = model_to_train(config, origin, trust_remote_code)
            _check_memory(config, source, job)
            source.check_output(folder.path, _disk_bytes(config, source))
            check_field(texts, text_field)
            corpus = Corpus.build(
                find_domains(texts, text_field), source.tokenizer, writable_folder(folder.path)
            )
        if len(set(job.ranks.gather(corpus.fingerprint))) > 1:
            raise ValueError("the ranks read different texts: every machine needs the same files")
        use_backend(model := source.trainable_meta_model(), backend, job.device)
        if origin:
            fill(model, origin, job.device)
        job.spread_experts(model, config)
        if not origin:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(config.training.seed)
                initialize(model, job.device)
        job.place_experts(model)
        state = RunState(
            config=config,
            text_uris=list(map(uri_of, texts)),
            text_field=text_field,
            text_fingerprint=corpus.fingerprint,
            tokenizer=source.tokenizer.saved,
            changes=source.changes,
        )
        trainer = stack.enter_context(closing(Trainer(model, config, corpus)))
        replaced = claim(folder, job, stack, overwrite=overwrite)
        run = Run(folder.successor if replaced else folder, state, trainer, job, replaced)
        with job.ranks.together():
            if run.is_first:
                source.save_all_but_weights(run.folder.transformers, model, {})
        if not replaced:
            run.save()
        yield run


@contextmanager
def resumed_run(
    folder: RunFolder,
    texts: Sequence[Path],
    text_field: str | None,
    overrides: Overrides,
    spread: Spread,
    *,
    trust_remote_code: bool = False,
    backend: str = "auto",
) -> Iterator[Run]:
    """Resume a run from its checkpoint. Settings and text that are not given again stay as they were."""
    planned = resumed_config(Checkpoint.open(folder.path).state.config, overrides)
    with joined(planned.training.device, spread.checked(planned)) as job, ExitStack() as stack:
        with job.ranks.together():
            if job.ranks.is_first:
                stack.enter_context(folder.locked())
        with job.ranks.together():
            checkpoint = Checkpoint.open(folder.path)  # again, now that no other run can change it
            state = checkpoint.state
            config = resumed_config(state.config, overrides)
            steps = config.training.steps
            if steps != state.config.training.steps and steps <= state.step:
                raise ValueError(f"the run has taken {state.step} steps already: --steps must be higher")
            loading = Loading("cpu", trust_remote_code=trust_remote_code)
            source = checkpoint.saved_model(str(folder.path), loading)
            if steps > state.step:
                check_space(folder.path, _CHECKPOINT_BYTES * source.parameters_per_rank(1))
            texts = texts or _saved_texts(state)
            text_field = text_field or state.text_field
            domains = find_domains(texts, text_field, json_as_text=state.json_as_text)
            corpus = Corpus.build(domains, source.tokenizer, writable_folder(folder.path))
            if corpus.fingerprint != state.text_fingerprint:
                raise ValueError("cannot resume: the text differs from the one that this run began with")
        model = source.trainable_meta_model()
        use_backend(model, backend, job.device)
        model = materialized(job.spread_experts(model, config), job.device)
        job.place_experts(model)
        trainer = stack.enter_context(closing(Trainer(model, config, corpus)))
        checkpoint.restore(model, trainer.optimizer)
        changes = {"config": config, "text_uris": list(map(uri_of, texts)), "text_field": text_field}
        run = Run(folder, state.model_copy(update=changes), trainer, job)
        if job.ranks.any(run.state != state):
            run.save()  # or a crash before the next save would undo the changes
        yield run


def _saved_texts(state: RunState) -> list[Path]:
    texts = [path_of(uri) for uri in state.text_uris]
    if missing := next((path for path in texts if not path.exists()), None):
        raise FileNotFoundError(f"the run's text {missing} does not exist: if it has moved, name it again")
    return texts


def _disk_bytes(config: RunConfig, source: SavedModel) -> int:
    """Count the bytes of the last checkpoint, and of the one that stays until it is complete."""
    training, count = config.training, source.parameters_per_rank(1)
    return count * (_CHECKPOINT_BYTES + (_CHECKPOINT_BYTES if training.steps > training.save_every else 4))


def _check_memory(config: RunConfig, source: SavedModel, job: Job) -> None:
    """Raise if float32 weights, gradients and AdamW moments, or a micro-batch's activations, cannot fit."""
    count, training = source.parameters_per_rank(job.spread.ranks), config.training
    check_fits(16 * count, job.device, f"training {count:,} parameters")
    tokens = -(-training.batch_size // job.ranks.size) * config.model.context
    values = tokens * source.activations_per_token(training.activation_checkpointing)
    check_fits(4 * values, job.device, f"a micro-batch of {tokens:,} tokens")

"""Starting, resuming and finishing a fine-tuning run."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from turnout._files import write_text
from turnout._output import check_outside, check_space, is_gguf, writable_folder
from turnout._progress import Stage, silently
from turnout.data.packing import Rows, ShuffledRows
from turnout.finetune import esft
from turnout.finetune.data import Data
from turnout.finetune.folder import AdapterFolder, State
from turnout.finetune.measuring import Measurement, effect, measure
from turnout.finetune.memory import Memory
from turnout.finetune.model import adaptable, adapter_size, base_name, fingerprint, with_new_adapter
from turnout.finetune.needs import Probe, probe, trial
from turnout.finetune.outcome import Outcome
from turnout.finetune.recipe import Recipe, new_recipe, resumed_recipe
from turnout.finetune.trainer import AdapterTrainer
from turnout.formats.layouts import check_activations
from turnout.loading import open_model
from turnout.model.running import language_model
from turnout.parallel.checkpoint import load, save
from turnout.saved.models import Loading, SavedModel
from turnout.train.folder import STATE_KEY
from turnout.train.job import Job, Spread, joined
from turnout.train.loop import Loop, claim
from turnout.train.metrics import StepMetrics

_DISK_BYTES = 2 * 16  # for a parameter: the checkpoint and the adapter, and the ones that they replace
_FEWEST_STEPS, _MOST_EPOCHS = 100, 3
_SECONDS_BETWEEN_SAVES, _MOST_STEPS_BETWEEN_SAVES = 300, 50
_FORWARD_SHARE = 0.45  # of a training pass's time, when the weights are frozen


@dataclass(frozen=True)
class Request:
    """What the command was asked. `flags` are the fields of a `Recipe` that the user gave."""

    model: str
    paths: Sequence[Path]
    flags: Mapping[str, Any]
    loading: Loading
    resume: bool = False
    overwrite: bool = False
    activation_checkpointing: bool | None = None


class Finetuning(Loop[State, AdapterTrainer]):
    """`first_loss` and `step_seconds` are from a trial of the next step's first micro-batch."""

    folder: AdapterFolder
    general: Rows
    first_loss: float
    step_seconds: float
    _before: Measurement | None = None

    @property
    def seconds_left(self) -> float:
        trainer, training, done = self.trainer, self.trainer.training, self.state.step
        validations = math.ceil((training.steps - done) / training.eval_every) + 1
        measured = validations * len(trainer.validation) + 2 * len(self.general)
        row_seconds = self.step_seconds / (training.batch_size * training.accumulate)
        return (training.steps - done) * self.step_seconds + _FORWARD_SHARE * measured * row_seconds

    def outcome(self) -> Outcome:
        return Outcome(
            base=self.state.base,
            settings=self.state.config,
            trained_parameters=sum(weights.numel() for weights in self.trainer.adapter.values()),
            training_tokens=self.trainer.rows.tokens,
            trained_experts=self.state.trained_experts,
        )

    def measure_effects(self, stage: Stage) -> None:
        """Run the validation and the general text without the adapter and with it, and save the changes."""
        model, validation, after = self.trainer.model, self.trainer.validation, self.trainer.validated
        rows = 2 * len(self.general) + len(validation) * [self._before, after].count(None)
        with stage("Measuring what changed", rows) as advance:
            with model.disable_adapter():
                before = self._before or measure(model, validation, advance)
                general_before = measure(model, self.general, advance)
            effects = {
                "validation": effect(before, after or measure(model, validation, advance)),
                "general": effect(general_before, measure(model, self.general, advance)),
            }
        if self.is_first:
            self._write(self.outcome().model_copy(update=effects))

    def _opening_rows(self) -> list[StepMetrics]:
        validation = self.trainer.validate(self.trainer.training.eval_tokens)
        self._before, layers = self.trainer.validated, validation.record.layers
        idle = dict.fromkeys(
            ("seconds", "tokens_per_second", "grad_norm", "learning_rate", "weighted_loss"), 0.0
        )
        row = StepMetrics(
            step=0,
            loss=self.first_loss,
            val_loss=validation.loss.mean,
            z_loss=validation.record.z_loss,
            scores=[layer.score for layer in layers],
            max_loads=[layer.max_load for layer in layers],
            **idle,
        )
        return [row]

    def _describe(self) -> None:
        self._write(self.outcome())

    def _write(self, outcome: Outcome) -> None:
        write_text(self.folder.config, outcome.model_dump_json(indent=1) + "\n")

    def _write_checkpoint(self) -> None:
        metadata = {STATE_KEY: self.state.model_dump_json()}
        save(self.folder.checkpoint, self.trainer.adapter, self.trainer.optimizer, metadata=metadata)
        self.write_adapter()

    def write_adapter(self) -> None:
        with self.job.ranks.together():
            if self.is_first:
                self.folder.write_adapter(self.trainer.model)


@contextmanager
def finetuning(
    request: Request, folder: AdapterFolder, say: Callable[[str], None], stage: Stage
) -> Iterator[Finetuning]:
    """Start or resume a run. Nothing is written until the model, the settings and the data have run."""
    with joined(str(request.loading.device), Spread()) as job, ExitStack() as stack:
        stage = stage if job.ranks.is_first else silently
        with job.ranks.together():
            if request.resume and job.ranks.is_first and folder.state():
                stack.enter_context(folder.locked())
        with job.ranks.together():
            state, saved, data, memory = _checked(request, folder, job, stage)
            with stage("Loading the model", 1):
                found = probe(model := with_new_adapter(saved, state.config))
            if (weights := fingerprint(model)) != (state.base_fingerprint or weights):
                raise ValueError(f"cannot resume: {saved.name} has other weights than this run began with")
            recipe = _with_steps(state.config, data, found)
            state = state.model_copy(update={"config": recipe, "base_fingerprint": weights})
            memory = _fitted(memory, model, found, state.config, job, request.activation_checkpointing)
        if len(set(job.ranks.gather(data.fingerprint))) > 1:
            raise ValueError("the ranks read different data: every machine needs the same files")
        if job.ranks.is_first:
            for line in _description(state.config, data, found, memory):
                say(line)
        run = _ready(state, model, data, found, folder, job, stage)
        if request.resume:
            load(folder.checkpoint, run.trainer.adapter, run.trainer.optimizer)
            run.save()  # a kill may have come between the checkpoint and the adapter
        elif claim(folder, job, stack, overwrite=request.overwrite):
            run.folder, run.replaced = folder.successor, folder
        else:
            run.save()
        yield run


def _checked(
    request: Request, folder: AdapterFolder, job: Job, stage: Stage
) -> tuple[State, SavedModel, Data, list[Memory]]:
    """Do all that needs no weights, so that what cannot work is refused quickly."""
    earlier = folder.state() if request.resume else None
    if earlier is None:
        folder.check_free(overwrite=request.overwrite)
    recipe = resumed_recipe(earlier.config, request.flags) if earlier else new_recipe(request.flags)
    check_outside(folder.path, request.model)
    loading = replace(request.loading, device=job.device, dtype=recipe.dtype, activations=recipe.activations)
    saved = adaptable(open_model(request.model, loading), recipe)
    if recipe.dtype == "auto" and is_gguf(saved.name) and saved.quantized_formats:
        # Beside 4 or 8 bits its rounding is slight, and it halves the activations and the time of some GEMMs.
        saved = saved.changed(loading=replace(loading, dtype="bfloat16"))
    if recipe.activations:
        check_activations(recipe.activations, saved.quantized_formats)
    rank, parameters = adapter_size(saved, recipe)
    for part in (memory := Memory.on_each_device(saved, parameters, rank * ("experts" in recipe.modules))):
        part.check()
    check_space(folder.path, _DISK_BYTES * parameters)
    with stage("Reading the data", 1):
        scratch = writable_folder(folder.path)
        data = Data.read(request.paths, recipe, saved.tokenizer, saved.longest_context, scratch)
    recipe = recipe.with_defaults(rank=rank, context=data.training.context, batch_size=job.ranks.size)
    if (recipe.batch_size or 0) < job.ranks.size:
        raise ValueError(f"--batch-size {recipe.batch_size} leaves some of the {job.ranks.size} ranks no row")
    state = State(config=recipe, base=base_name(saved.name), data_fingerprint=data.fingerprint)
    return (_resumed(earlier, state) if earlier else state), saved, data, memory


def _resumed(earlier: State, now: State) -> State:
    steps, has_moved = (
        now.config.steps or 0,
        Path(earlier.base).is_absolute() and not Path(earlier.base).exists(),
    )
    if now.base != base_name(earlier.base) and not has_moved:
        raise ValueError(f"cannot resume with {now.base}: the run adapts {earlier.base}")
    if now.data_fingerprint != earlier.data_fingerprint:
        raise ValueError("cannot resume: the data differs from what this run began with")
    if steps != earlier.config.steps and steps <= earlier.step:
        raise ValueError(f"the run has taken {earlier.step} steps already: --steps must be higher")
    return earlier.model_copy(update={"config": now.config, "base": now.base})


def _rows_per_step(recipe: Recipe) -> int:
    return (recipe.batch_size or 1) * recipe.accumulate


def _with_steps(recipe: Recipe, data: Data, found: Probe) -> Recipe:
    """Choose one epoch, or a few for little data, and spend a tenth of the time on validation."""
    epoch = math.ceil(len(data.training.rows(packed=found.can_pack)) / _rows_per_step(recipe))
    steps = recipe.steps or min(_MOST_EPOCHS * epoch, max(epoch, _FEWEST_STEPS))
    cost = _FORWARD_SHARE * len(data.validation.rows(packed=found.can_pack)) / _rows_per_step(recipe)
    return recipe.with_defaults(steps=steps, eval_every=math.ceil(max(10 * cost, steps / 20)))


def _fitted(
    memory: list[Memory], model: Any, found: Probe, recipe: Recipe, job: Job, checkpointing: bool | None
) -> list[Memory]:
    """Add the activations, and turn on checkpointing if it is asked for, or if they would hardly fit."""
    rows, context = math.ceil((recipe.batch_size or 1) / job.ranks.size), recipe.context or 0
    memory = [replace(one, activations=found.activation_bytes(rows, context, one.device)) for one in memory]
    if any(part.is_tight for part in memory) if checkpointing is None else checkpointing:
        (view := language_model(model)).enable_activation_checkpointing()
        between = rows * context * view.embedding.embedding_dim * view.embedding.weight.dtype.itemsize
        layers = model.config.get_text_config().num_hidden_layers
        memory = [part.checkpointed(layers, between) for part in memory]
    for part in memory:
        part.check()
        part.warn_if_slow()
    return memory


def _description(recipe: Recipe, data: Data, found: Probe, memory: list[Memory]) -> Iterator[str]:
    source = "from --validation" if recipe.validation else "held out to validate"
    modules = ", ".join(recipe.modules)
    parameters, is_chat = sum(part.parameters for part in memory), data.training.examples.is_chat
    yield f"Training {parameters:,} parameters: LoRA of rank {recipe.rank} on {modules}"
    kinds = {
        "the assistant's turns of {:,} chats": is_chat.sum(),
        "all of {:,} plain texts": (~is_chat).sum(),
    }
    yield "It learns " + " and ".join(kind.format(count) for kind, count in kinds.items() if count)
    yield f"{data.training.tokens:,} tokens to train on, and {data.validation.tokens:,} {source}"
    if not found.can_pack:
        yield "This model's layers would see across packed sequences, so each sequence gets its own row"
    yield from (part.sentence() for part in memory)


def _ready(
    state: State, model: Any, data: Data, found: Probe, folder: AdapterFolder, job: Job, stage: Stage
) -> Finetuning:
    """Choose ESFT's experts, time a micro-batch, and make the trainer."""
    recipe, packed = state.config, found.can_pack
    if recipe.esft and state.trained_experts is None:
        sample = data.training.sample(recipe.eval_tokens).rows(packed=packed)
        with stage("Choosing the experts", len(sample)) as advance:
            gates = measure(model, sample, advance).gates
        esft.freeze_others(model, chosen := [esft.most_used(layer, recipe.esft) for layer in gates])
        state = state.model_copy(update={"trained_experts": chosen})
    rows = ShuffledRows(data.training.rows(packed=packed), recipe.seed)
    batch = rows.batch(state.step * _rows_per_step(recipe), recipe.batch_size or 1)
    with stage("Timing a step", 1):
        loss, seconds = job.ranks.gather(trial(model, job.ranks.share(batch)))[0]
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss of {state.base} is {loss} before any training")
    between_saves = math.ceil(_SECONDS_BETWEEN_SAVES / (seconds * recipe.accumulate))
    recipe = recipe.with_defaults(save_every=min(between_saves, _MOST_STEPS_BETWEEN_SAVES))
    trainer = AdapterTrainer(model, recipe, rows, data.validation.rows(packed=packed))
    run = Finetuning(folder, state.model_copy(update={"config": recipe}), trainer, job)
    run.general, run.first_loss = data.general.rows(packed=packed), loss
    run.step_seconds = seconds * recipe.accumulate
    return run

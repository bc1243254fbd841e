"""A compression from start to end: plan, check, apply, save, reload, compare."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from turnout._files import as_utf8
from turnout._folder import Folder
from turnout._output import Output
from turnout._progress import Stage
from turnout.compress.candidates import Freedom
from turnout.compress.metrics import figures, qualities
from turnout.compress.outcome import LayerOutcome, Outcome
from turnout.compress.recipes import Choice, Recipe, dense_formats, even_recipe, sites_for
from turnout.compress.saliency import Saliency, SaliencyRule
from turnout.compress.search import Budget, Space
from turnout.compress.step_cache import StepCache
from turnout.data.calibration import CalibrationText
from turnout.formats.layouts import WeightFormat
from turnout.formats.quantized import unfilled
from turnout.model.running import language_model, use_kernels
from turnout.model.sizes import weight_bytes
from turnout.model.tensors import on_meta, put
from turnout.saved.devices import devices_of, total_memory
from turnout.saved.folders import reload_checked, save_model
from turnout.saved.models import SavedModel
from turnout.surgery.changes import Changes
from turnout.surgery.experts import expert_layers
from turnout.train.distillation import Distillation, check_memory


@dataclass(frozen=True)
class Even:
    """A request to compress every layer alike. `experts` and `width` are the shares to keep."""

    experts: float = 1
    width: float = 1
    format: WeightFormat | None = None
    dense: WeightFormat | None = None


@dataclass(frozen=True)
class Search:
    """A request to search within size limits. Each is a function of the model's size, to allow fractions."""

    limits: Mapping[str, Callable[[int], int]]
    freedom: Freedom
    rounds: int = 1

    def budget(self, space: Space) -> Budget:
        return {name: limit(getattr(space.size, name)) for name, limit in self.limits.items()}


@dataclass
class Compression:
    """A compression in progress. `model` is the result so far, and shares the parent's unchanged tensors."""

    parent: nn.Module
    steps: StepCache
    healing: Distillation | None = None
    unhealed: nn.Module | None = None
    frontier: list[tuple[int, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model = self.parent
        self.kept = {layer.name: torch.arange(layer.num_experts) for layer in expert_layers(self.parent)}
        self._saliencies: dict[str, Saliency] = {}

    def evenly(self, request: Even) -> None:
        self._follow(even_recipe(self.model, **vars(request)), is_last=True)

    def search(self, request: Search, space: Space) -> None:
        """Score, choose and apply, once for each round. `space` is the parent's search space."""
        budget = request.budget(space)
        for rounds_left in range(request.rounds, 0, -1):
            if self.model is not self.parent:
                space = Space.of(self.model, request.freedom)
            scores = self.steps.scores(self.model, space, request.freedom)
            self.frontier = self.frontier or space.frontier(scores, budget)
            self._follow(space.on_the_way(scores, budget, rounds_left), is_last=rounds_left == 1)

    def _follow(self, recipe: Recipe, *, is_last: bool) -> None:
        steps, model, healing = self.steps, self.model, self.healing
        if not is_last:
            recipe = {name: choice.model_copy(update={"format": None}) for name, choice in recipe.items()}
        if not is_last and not any(choice.reshapes for choice in recipe.values()):
            return
        calibration = steps.calibration(model, sites_for(model, recipe))
        self._track_experts(recipe, saliencies := steps.saliencies(model, calibration))
        shaped = steps.with_layers(model, recipe, saliencies, calibration, quantizes=True)
        self.model = steps.with_dense(shaped, recipe, calibration)
        if not healing or not _can_heal(model, recipe, healing):
            return
        self.unhealed = self.model
        if healing.freeze_experts:  # so healing makes up for their quantisation error too
            model = steps.healed(shaped, self.parent, healing)
        else:
            model = steps.with_layers(model, recipe, saliencies, calibration, quantizes=False)
            model = steps.healed(model, self.parent, healing)
            formats = {name: Choice(format=choice.format) for name, choice in recipe.items() if choice.format}
            if formats:
                calibration = steps.calibration(model, sites_for(model, formats))
                model = steps.with_layers(model, formats, None, calibration, quantizes=True)
        self.model = steps.with_dense(model, recipe, calibration)

    def _track_experts(self, recipe: Recipe, saliencies: dict[str, Saliency]) -> None:
        self._saliencies = self._saliencies or saliencies  # the first are in the parent's numbers
        for layer in expert_layers(self.model):
            if shape := recipe.get(layer.name, Choice()).shape:
                kept = saliencies[layer.name].best_experts(self.steps.rule, shape.num_experts, layer.groups)
                self.kept[layer.name] = self.kept[layer.name][kept]

    def layers(self) -> Iterator[LayerOutcome]:
        for layer in expert_layers(self.model):
            saliency = self._saliencies[layer.name]
            scores, counts = saliency.scores(self.steps.rule).tolist(), saliency.counts
            yield LayerOutcome(
                name=layer.name,
                kept=self.kept[layer.name].tolist(),
                d_hidden=layer.d_hidden,
                top_k=layer.top_k,
                format=getattr(layer.bank.w_in, "format", None),
                parent_experts=len(scores),
                unseen=saliency.unseen,
                saliency=[score if count else None for score, count in zip(scores, counts, strict=True)],
            )


def _can_heal(model: nn.Module, recipe: Recipe, healing: Distillation) -> bool:
    """Whether distillation has anything to repair: pruning, or quantised experts if they are frozen."""
    rounded = (recipe.get(layer.name, Choice()).format for layer in expert_layers(model))
    return any(choice.reshapes for choice in recipe.values()) or (healing.freeze_experts and any(rounded))


@dataclass(frozen=True)
class Job:
    request: Even | Search
    rule: SaliencyRule
    healing: Distillation | None
    cache_tokens: int
    memory: int | None


def loaded_parent(source: SavedModel) -> nn.Module:
    language_model(parent := use_kernels(source.load_for_changing())).drop_nothing()
    return parent.requires_grad_(False)


def check_even(model: nn.Module, request: Even, healing: Distillation | None = None) -> nn.Module:
    """Refuse a request that is impossible or changes nothing, or return its result on the meta device."""
    recipe = even_recipe(model, **vars(request))
    if not any(choice != Choice() for choice in recipe.values()):
        raise ValueError("that would change nothing: every layer keeps all its experts and all their width")
    if healing and not _can_heal(model, recipe, healing):
        raise ValueError("--heal would change nothing: it repairs pruning, and quantised frozen experts")
    for layer in expert_layers(result := on_meta(model)):
        if shape := recipe[layer.name].shape:
            layer = shape.applied_to(layer)
        if format := request.format:
            layer = layer.with_matrices(unfilled(layer.bank.w_in, format), unfilled(layer.bank.w_out, format))
        layer.install(result)
    for weight, format in dense_formats(result, recipe):
        put(result, weight.names, unfilled(weight.tensor, format))
    return result


def planned(
    parent: nn.Module, request: Even | Search, healing: Distillation | None
) -> tuple[Callable[[Compression], None], int]:
    """Check the request before any work. Return the function that carries it out, and the result's bytes."""
    if isinstance(request, Even):
        size = weight_bytes(check_even(parent, request, healing))
        return lambda compression: compression.evenly(request), size
    space = Space.of(parent, request.freedom)
    space.check(budget := request.budget(space))
    size = min(budget.get("bytes", space.smallest("bytes")), space.size.bytes)
    return lambda compression: compression.search(request, space), size


def compress(
    source: SavedModel,
    samples: CalibrationText,
    job: Job,
    output: Output,
    stage: Stage,
    report: Callable[[Outcome, Path], None],
) -> Outcome:
    """Compress `source` into the output's draft. `report` may add files to it."""
    is_search, draft = isinstance(job.request, Search), output.draft
    parent = loaded_parent(source)
    carry_out, size = planned(parent, job.request, job.healing)
    if job.healing:
        check_memory(parent, devices_of(parent), job.healing)
    cache = StepCache(output.scratch, samples, job.rule, stage)
    source.check_output(output.path, size + cache.bytes_to_come(parent))
    output.is_resumable = is_search or bool(job.healing)
    carry_out(done := Compression(parent, cache, job.healing))
    # In transformers' format, the longer header could take a search's result past its budget.
    save_model(draft, source, done.model, kept=done.kept, for_transformers=not is_search)
    output.keep_on_failure()
    child = reload_checked(draft, source.loading, done.model, samples.held_out[0])
    models = [parent, child, *filter(None, [done.unhealed])]
    with stage("Measuring", sum(batch.numel() for batch in samples.held_out)) as advance:
        before, after, *unhealed = qualities(models, samples.held_out, advance)
        text = torch.cat([batch.flatten() for batch in samples.held_out])
        memory = job.memory or total_memory(devices_of(parent))
        before, after = figures(models[:2], [before, after], text, job.cache_tokens, memory)
    changes = Changes.between(parent, child)
    dense = [stored.format for name, stored in changes.quantized.items() if ".experts." not in name]
    outcome = Outcome(
        parent=as_utf8(source.name),
        loads_in_transformers=not Folder(draft).weights.exists(),
        saliency=job.rule,
        calibration_tokens=sum(batch.numel() for batch in samples.calibration),
        held_out_tokens=len(text),
        cache_context=job.cache_tokens,
        memory=memory,
        before=before,
        after=after,
        unhealed=next(iter(unhealed), None),
        layers=list(done.layers()),
        states=changes.states,
        dense=Counter(dense),
        frontier=done.frontier,
    )
    outcome.save(draft)
    report(outcome, draft)
    return outcome

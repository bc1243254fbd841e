"""A compression from start to end: plan, check, apply, save, reload, compare."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from turnout._files import as_utf8
from turnout._folder import Folder
from turnout._output import Output, is_gguf
from turnout._progress import Stage
from turnout.compress.candidates import Freedom, GGUFSearch
from turnout.compress.metrics import figures, qualities
from turnout.compress.needs import Forecast
from turnout.compress.outcome import LayerOutcome, Outcome
from turnout.compress.recipes import Choice, Recipe, dense_formats, even_recipe, sites_for
from turnout.compress.rounding import Format, is_worth_rounding
from turnout.compress.saliency import Saliency, SaliencyRule
from turnout.compress.saving import saved_and_reloaded
from turnout.compress.search import Budget, Space
from turnout.compress.sensitivity import sites_for_scoring
from turnout.compress.step_cache import StepCache
from turnout.data.calibration import CalibrationText
from turnout.formats.quantized import unfilled
from turnout.model.running import language_model, use_kernels
from turnout.model.sizes import weight_bytes
from turnout.model.tensors import on_meta, put, saved_tensors
from turnout.saved.devices import devices_of, total_memory
from turnout.saved.models import SavedModel
from turnout.surgery.changes import changed_states
from turnout.surgery.experts import expert_layers, packed_parts
from turnout.train.adapters import check_adaptable
from turnout.train.distillation import Distillation

_GGUF_TYPES: dict[Format | None, Format | None] = {"int4": "Q4_0", "int8": "Q8_0", None: None}


@dataclass(frozen=True)
class Even:
    """A request to compress every layer alike. `even_recipe` explains the fields."""

    experts: float = 1
    width: float = 1
    format: Format | None = None
    dense: Format | None = None
    gguf_tensors: Collection[str] | None = None

    def for_gguf(self, source: SavedModel) -> "Even":
        """Adapt the request to a GGUF result, or raise if GGUF cannot hold this model."""
        from turnout.gguf.saving import planned

        if not {self.format, self.dense} <= _GGUF_TYPES.keys():
            raise ValueError("GGUF has no type for mxfp8: pass 8 or 4 bits, or a folder as --out")
        formats = _GGUF_TYPES[self.format], _GGUF_TYPES[self.dense]
        return Even(self.experts, self.width, *formats, planned(source, source.meta_model()).quantizable)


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

    def search_for_gguf(self, source: SavedModel, request: GGUFSearch) -> None:
        from turnout.compress.gguf_search import GGUFCompression
        from turnout.compress.gguf_space import GGUFSpace

        search = GGUFCompression(self.parent, GGUFSpace(source, request), self.steps)
        shape, types = search.choose()
        saliencies = self.steps.saliencies(self.parent, search.calibration)
        self.track_experts(dict.fromkeys(self.kept, Choice(shape=shape)), saliencies)
        self.model = search.apply(shape, types, saliencies)

    def _follow(self, recipe: Recipe, *, is_last: bool) -> None:
        steps, model, healing = self.steps, self.model, self.healing
        if not is_last:
            recipe = {name: choice.model_copy(update={"format": None}) for name, choice in recipe.items()}
        if not is_last and not any(choice.reshapes for choice in recipe.values()):
            return
        calibration = steps.calibration(model, sites_for(model, recipe))
        self.track_experts(recipe, saliencies := steps.saliencies(model, calibration))
        shaped = steps.with_layers(model, recipe, saliencies, calibration, quantizes=True)
        self.model = steps.with_dense(shaped, recipe, calibration)
        if not healing or not _can_heal(model, recipe, healing):
            return
        self.unhealed = self.model
        if not healing.changes_experts:  # so healing makes up for their quantisation error too
            model = steps.healed(shaped, self.parent, healing)
        else:
            model = steps.with_layers(model, recipe, saliencies, calibration, quantizes=False)
            model = steps.healed(model, self.parent, healing)
            formats = {name: Choice(format=choice.format) for name, choice in recipe.items() if choice.format}
            if formats:
                calibration = steps.calibration(model, sites_for(model, formats))
                model = steps.with_layers(model, formats, None, calibration, quantizes=True)
        self.model = steps.with_dense(model, recipe, calibration)

    def track_experts(self, recipe: Recipe, saliencies: dict[str, Saliency]) -> None:
        """Note which experts the recipe will keep. Call it before `model` becomes the pruned one."""
        self._saliencies = self._saliencies or saliencies  # the first are in the parent's numbers
        for layer in expert_layers(self.model):
            if shape := recipe.get(layer.name, Choice()).shape:
                kept = saliencies[layer.name].best_experts(self.steps.rule, shape.num_experts, layer.groups)
                self.kept[layer.name] = self.kept[layer.name][kept]

    def layers(self, saved: nn.Module) -> Iterator[LayerOutcome]:
        """Describe the layers of the reloaded result, whose formats may be GGUF's in place of `model`'s."""
        for layer in expert_layers(saved):
            saliency = self._saliencies[layer.name]
            scores, counts = saliency.scores(self.steps.rule).tolist(), saliency.counts
            formats = set(layer.formats.values())
            yield LayerOutcome(
                name=layer.name,
                kept=self.kept[layer.name].tolist(),
                d_hidden=layer.d_hidden,
                top_k=layer.top_k,
                format=formats.pop() if len(formats) == 1 else "mixed",
                formats=layer.formats,
                parent_experts=len(scores),
                unseen=saliency.unseen,
                saliency=[score if count else None for score, count in zip(scores, counts, strict=True)],
            )


def _can_heal(model: nn.Module, recipe: Recipe, healing: Distillation) -> bool:
    """Whether distillation has anything to repair: pruning, or quantised experts if they are frozen."""
    rounded = (recipe.get(layer.name, Choice()).format for layer in expert_layers(model))
    return any(choice.reshapes for choice in recipe.values()) or (
        not healing.changes_experts and any(rounded)
    )


@dataclass(frozen=True)
class Job:
    request: Even | Search | GGUFSearch
    rule: SaliencyRule
    healing: Distillation | None
    cache_tokens: int
    memory: int | None

    @property
    def mtp_type(self) -> str | None:
        """In a GGUF file, the type of the MTP layers that the model does not run."""
        if isinstance(self.request, Even):
            return self.request.format
        return self.request.mtp_type if isinstance(self.request, GGUFSearch) else None


def loaded_parent(source: SavedModel, scratch: Path | None = None) -> nn.Module:
    """Load a model to compress. Given a folder for temporary files, its weights stay memory-mapped."""
    parent = use_kernels(source.load_mapped(scratch) if scratch else source.load_for_changing())
    language_model(parent).drop_nothing()
    return parent.requires_grad_(False)


def check_even(model: nn.Module, request: Even, healing: Distillation | None = None) -> nn.Module:
    """Refuse a request that is impossible or changes nothing, or return its result on the meta device."""
    recipe = even_recipe(model, **vars(request))
    if not any(choice != Choice() for choice in recipe.values()):
        raise ValueError(
            "that would change nothing: every layer keeps all its experts, their width and their format"
        )
    if healing and not _can_heal(model, recipe, healing):
        raise ValueError("--heal would change nothing: it repairs pruning, and quantised frozen experts")
    for layer in expert_layers(result := on_meta(model)):
        if shape := recipe[layer.name].shape:
            layer = shape.applied_to(layer)
        if format := recipe[layer.name].format:
            matrices = (layer.bank.w_in, layer.bank.w_out)
            layer = layer.with_matrices(
                *(unfilled(w, format) if is_worth_rounding(w, format) else w for w in matrices)
            )
        layer.install(result)
    for weight, format in dense_formats(result, recipe):
        put(result, weight.names, unfilled(weight.tensor, format))
    return result


def forecast(source: SavedModel, job: Job, out: Path) -> Forecast:
    """Refuse a job that cannot succeed, before any weight is read. Otherwise say what it will take."""
    parent, request, healing = source.meta_model(), job.request, job.healing
    if not is_gguf(out):
        source.check_unquantized()
    if healing and not healing.freeze_experts and any(layer.is_packed for layer in expert_layers(parent)):
        raise ValueError(
            f"the experts of {source.name} are quantised and cannot train: leave --heal-experts out"
        )
    if healing and healing.rank:
        check_adaptable(parent, "--heal-rank")
    if isinstance(request, GGUFSearch):
        from turnout.compress.gguf_space import GGUFSpace

        (candidates := GGUFSpace(source, request)).check()
        return Forecast(parent, candidates.budget, candidates.sites())
    if isinstance(request, Search):
        space = Space.of(parent, request.freedom)
        space.check(budget := request.budget(space))
        size = min(budget.get("bytes", space.smallest("bytes")), space.size.bytes)
        return Forecast(parent, size, sites_for_scoring(parent, space.parts), request.rounds, healing)
    result = check_even(parent, request, healing)
    sites = sites_for(parent, even_recipe(parent, **vars(request)))
    if not is_gguf(out):
        return Forecast(parent, weight_bytes(result), sites, 1, healing, not _packed_formats(result))
    from turnout.gguf.saving import planned

    return Forecast(parent, planned(source, result, mtp_type=job.mtp_type).bytes, sites, 1, healing)


def _packed_formats(model: nn.Module) -> dict[str, str]:
    parts = ((names[0], packed_parts(tensor)) for names, tensor in saved_tensors(model))
    return {name: own[0].format for name, own in parts if own}


def compress(
    source: SavedModel,
    samples: CalibrationText,
    job: Job,
    output: Output,
    stage: Stage,
    report: Callable[[Outcome, Path], None],
) -> Outcome:
    """Compress `source` into the output's draft, once `forecast` has accepted the job."""
    parent = loaded_parent(source, output.scratch)
    done = Compression(parent, StepCache(output.scratch, samples, job.rule, stage), job.healing)
    if isinstance(request := job.request, Search):
        (space := Space.of(parent, request.freedom)).check(request.budget(space))
        output.is_resumable = True
        done.search(request, space)
    elif isinstance(request, GGUFSearch):
        output.is_resumable = True
        done.search_for_gguf(source, request)
    else:
        output.is_resumable = bool(job.healing)
        done.evenly(request)
    return finish(source, done, job, output, report)


def finish(
    source: SavedModel, done: Compression, job: Job, output: Output, report: Callable[[Outcome, Path], None]
) -> Outcome:
    """Save `done.model` as the output's draft, reload, check and measure it. `report` adds to a folder."""
    parent, samples, stage, draft = done.parent, done.steps.samples, done.steps.stage, output.draft
    # In transformers' format, the longer header could take a search's result past its budget.
    is_even, probe = isinstance(job.request, Even), samples.held_out[0]
    with stage("Saving and checking", 1):
        child = saved_and_reloaded(
            source, done.model, done.kept, output, probe, for_transformers=is_even, mtp_type=job.mtp_type
        )
    models = [parent, child, *filter(None, [done.unhealed])]
    with stage("Measuring", sum(batch.numel() for batch in samples.held_out)) as advance:
        before, after, *unhealed = qualities(models, samples.held_out, advance, samples.domains)
        text = torch.cat([batch.flatten() for batch in samples.held_out])
        memory = job.memory or total_memory(devices_of(parent))
        cache_dtype = torch.float16 if is_gguf(output.path) else None  # as llama.cpp and `generate` keep it
        before, after = figures(models[:2], [before, after], text, job.cache_tokens, memory, cache_dtype)
    dense = [format for name, format in _packed_formats(child).items() if ".experts." not in name]
    outcome = Outcome(
        parent=as_utf8(source.name),
        loads_in_transformers=draft.is_dir() and not Folder(draft).weights.exists(),
        saliency=job.rule,
        calibration_tokens=sum(batch.numel() for batch in samples.calibration),
        held_out_tokens=len(text),
        cache_context=job.cache_tokens,
        memory=memory,
        before=before,
        after=after,
        unhealed=next(iter(unhealed), None),
        layers=list(done.layers(child)),
        states=changed_states(parent, child),
        dense=Counter(dense),
        frontier=done.frontier,
    )
    if draft.is_dir():
        outcome.save(draft)
        report(outcome, draft)
    return outcome

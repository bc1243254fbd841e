"""A distillation from start to end: saved models and text in, a saved student out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from turnout._output import Output
from turnout._progress import Advance, Stage
from turnout.data.corpus import Corpus, Tokens
from turnout.data.perplexity import evaluate
from turnout.data.text import Domain
from turnout.data.tokenizers import Tokenizer
from turnout.data.windows import TrainingWindows
from turnout.model.running import language_model
from turnout.model.sizes import weight_bytes
from turnout.saved.folders import reload_checked, save_model
from turnout.saved.models import SavedModel
from turnout.train.distillation import Distillation, Lesson, Teacher, check_memory, distill


@dataclass(frozen=True)
class DistillationResult:
    """Each step's KL divergence, and per domain the held-out loss "before", "after" and of the "teachers"."""

    divergences: list[float]
    losses: dict[str, dict[str, Any]]
    signals: list[int]


def teach(
    student: SavedModel,
    teachers: Sequence[SavedModel],
    weights: Sequence[float] | None,
    domains: Sequence[Domain],
    settings: Distillation,
    output: Output,
    stage: Stage,
    deferred_signals: Callable[[], AbstractContextManager[list[int]]],
    eval_tokens: int,
) -> DistillationResult:
    """Distil and save the student, even if interrupted. With no `weights`, teacher i teaches text i."""
    models = [student, *teachers]
    if weights is None and len(domains) != len(teachers):
        raise ValueError(f"--by-domain needs one TEXT for each teacher: {len(domains)} for {len(teachers)}")
    if (settings.prompt_tokens or 0) >= settings.context:
        raise ValueError(f"--prompt-tokens must be below the context, {settings.context}, for sampling")
    pieces = student.tokenizer.pieces()
    for saved in models:
        saved.check_causal()
        saved.check_context(settings.context)
        if saved is not student and saved.tokenizer.pieces() != pieces:
            raise ValueError(f"{saved.name} has another tokenizer than the student: their tokens must match")
    # Some may have added tokens to the shared ones. Every model knows the smallest vocabulary.
    tokenizer = min(models, key=lambda saved: saved.tokenizer.vocabulary).tokenizer
    settings = replace(settings, vocabulary=tokenizer.vocabulary)
    check_memory(meta_model := student.meta_model(), student.loading.devices, settings)
    if student.gguf_path:
        student.check_unquantized()
    student.check_output(output.path, weight_bytes(meta_model))
    parts, held_out = Corpus.build(domains, tokenizer, output.scratch).split()
    groups = [[part] for part in parts] if weights is None else [parts]
    windows = [TrainingWindows(group, settings.context, settings.seed, tokenizer.opening) for group in groups]

    trained, *frozen = (student.load_for_changing(), *(saved.load_for_inference() for saved in teachers))
    for model in (trained, *frozen):
        language_model(model).drop_nothing()
    teams = [[Teacher(model)] for model in frozen] if weights is None else [[*map(Teacher, frozen, weights)]]
    losses = partial(_losses, held_out, tokenizer, settings, eval_tokens)
    with stage("Measuring", len(models)) as advance:
        before, *of_teachers = (losses(model, advance) for model in (trained, *frozen))
    divergences = []
    with deferred_signals() as signals:  # until now there was nothing to save
        with stage("Distilling", settings.steps) as advance:
            for divergence in distill(trained, list(map(Lesson, windows, teams)), settings):
                divergences.append(divergence)
                advance(1)
                if signals:
                    break
        with stage("Saving and measuring", 1) as advance:
            save_model(output.draft, student, trained)
            output.keep_on_failure()
            probe = windows[0].batch(0, 1)[:, :-1]
            after = losses(reload_checked(output.draft, student.loading, trained, probe), advance)
    by_domain = {
        name: {"before": before[name], "after": after[name], "teachers": [loss[name] for loss in of_teachers]}
        for name in before
    }
    return DistillationResult(divergences, by_domain, signals)


def _losses(
    held_out: Mapping[str, Tokens],
    tokenizer: Tokenizer,
    settings: Distillation,
    eval_tokens: int,
    model: nn.Module,
    advance: Advance,
) -> dict[str, float]:
    """Measure the held-out loss of each domain separately, so that a small one is not left out."""
    sizes: dict[str, Any] = {
        "context": settings.context,
        "opening": tokenizer.opening,
        "batch_size": settings.batch_size,
        "max_tokens": max(1, eval_tokens // len(held_out)),
    }
    losses = {name: evaluate(model, {name: tokens}, **sizes).loss.mean for name, tokens in held_out.items()}
    advance(1)
    return losses

"""A distillation from start to end: saved models and text in, a saved student out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from turnout._files import nearest_folder, new_folder
from turnout._progress import Advance, Stage
from turnout.data.corpus import Corpus, Tokens
from turnout.data.perplexity import evaluate
from turnout.data.text import find_domains
from turnout.data.tokenizers import Tokenizer
from turnout.data.windows import TrainingWindows
from turnout.model.running import language_model
from turnout.saved.folders import save_checked
from turnout.saved.models import SavedModel
from turnout.train.distillation import Distillation, Lesson, Teacher, check_memory, distill


@dataclass(frozen=True)
class Taught:
    """Each step's divergence, and by domain the held-out loss "before", "after" and of the "teachers"."""

    divergences: list[float]
    losses: dict[str, dict[str, Any]]
    signals: list[int]


def teach(
    student: SavedModel,
    teachers: Sequence[SavedModel],
    weights: Sequence[float] | None,
    texts: Sequence[Path],
    settings: Distillation,
    out: Path,
    stage: Stage,
    deferred_signals: Callable[[], AbstractContextManager[list[int]]],
    eval_tokens: int,
) -> Taught:
    """With no `weights`, each teacher has the domain of its own number. A stopped student is saved too."""
    domains, models = find_domains(texts), [student, *teachers]
    if weights is None and len(domains) != len(teachers):
        raise ValueError(f"--by-domain needs one TEXT for each teacher: {len(domains)} for {len(teachers)}")
    if (settings.prompt_tokens or 0) >= settings.context:
        raise ValueError(
            f"--prompt-tokens must be below the context, {settings.context}, to leave some to sample"
        )
    pieces = student.tokenizer.pieces()
    for one in models:
        one.check_causal()
        one.check_context(settings.context)
        if one is not student and one.tokenizer.pieces() != pieces:
            raise ValueError(
                f"{one.name} has another tokenizer than the student: their tokens must be the same"
            )
    # Every model knows this one's tokens, where one has added some to those that they share.
    tokenizer = min((one.tokenizer for one in models), key=lambda own: own.vocabulary)
    settings = replace(settings, vocabulary=tokenizer.vocabulary)
    check_memory(student.meta_model(), student.loading.chosen_device, settings)
    parts, held_out = Corpus.build(domains, tokenizer, nearest_folder(out)).split()
    groups = [[part] for part in parts] if weights is None else [parts]
    windows = [TrainingWindows(group, settings.context, settings.seed, tokenizer.opening) for group in groups]

    pupil, *masters = (student.load_for_changing(), *(one.load() for one in teachers))
    for model in (pupil, *masters):
        language_model(model).drop_nothing()
    staffs = (
        [[Teacher(one)] for one in masters] if weights is None else [list(map(Teacher, masters, weights))]
    )
    losses = partial(_losses, held_out, tokenizer, settings, eval_tokens)
    with stage("Measuring", len(models)) as advance:
        before, *theirs = (losses(one, advance) for one in (pupil, *masters))
    divergences = []
    with deferred_signals() as signals:  # until now there was nothing to save
        with stage("Distilling", settings.steps) as advance:
            for divergence in distill(pupil, list(map(Lesson, windows, staffs)), settings):
                divergences.append(divergence)
                advance(1)
                if signals:
                    break
        with new_folder(out) as draft, stage("Saving and measuring", 1) as advance:
            after = losses(save_checked(draft, student, pupil, windows[0].batch(0, 1)[:, :-1]), advance)
    by_domain = {
        name: {"before": before[name], "after": after[name], "teachers": [own[name] for own in theirs]}
        for name in before
    }
    return Taught(divergences, by_domain, signals)


def _losses(
    held_out: Mapping[str, Tokens],
    tokenizer: Tokenizer,
    settings: Distillation,
    eval_tokens: int,
    model: nn.Module,
    advance: Advance,
) -> dict[str, float]:
    """Each domain alone, so that a small one is not left out."""
    sizes: dict[str, Any] = {
        "context": settings.context,
        "opening": tokenizer.opening,
        "batch_size": settings.batch_size,
        "max_tokens": max(1, eval_tokens // len(held_out)),
    }
    losses = {name: evaluate(model, {name: tokens}, **sizes).loss.mean for name, tokens in held_out.items()}
    advance(1)
    return losses

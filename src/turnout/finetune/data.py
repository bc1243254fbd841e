"""The three texts of a fine-tuning run: for training, for validation, and general text to show forgetting."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnout._lora_defaults import LORA_CONTEXT
from turnout.data.packing import Examples, Sequences
from turnout.data.text import check_field, find_domains, path_of
from turnout.data.tokenizers import PretrainedTokenizer
from turnout.finetune.recipe import Recipe

_LONGEST_CONTEXT = 2048  # of the defaults
_HELD_OUT_SHARE = 0.1
_GENERAL_SHARE = 0.25  # of `eval_tokens`


@dataclass(frozen=True)
class Data:
    training: Sequences
    validation: Sequences
    general: Sequences
    fingerprint: str

    @classmethod
    def read(
        cls,
        paths: Sequence[Path],
        recipe: Recipe,
        tokenizer: PretrainedTokenizer,
        longest_context: int | None,
        scratch: Path,
    ) -> Self:
        field, general = recipe.text_field, [path_of(recipe.general)] if recipe.general else []
        held_out = [path_of(recipe.validation)] if recipe.validation else []
        check_field(paths, field)
        # One call for both, which refuses a file that is given twice.
        domains = find_domains([*paths, *held_out], field, prefers_chats=True)
        general_domain = find_domains(general, field)[0]
        _check_apart(paths, held_out)
        examples = Examples.read(domains[: len(paths)], tokenizer, scratch)
        others = Examples.read(domains[len(paths) :], tokenizer, scratch) if held_out else None
        given = {"DATA": examples} | ({"--validation": others} if others else {})
        usual = max(map(_usual_context, given.values()))
        context = recipe.context or min(usual, longest_context or _LONGEST_CONTEXT)
        for name, part in given.items():
            _warn_of_losses(name, part, context, longest_context)
        training, fingerprint = examples.sequences(context), examples.fingerprint
        if others:
            validation, fingerprint = others.sequences(context), fingerprint + others.fingerprint
        else:
            training, validation = training.split(_HELD_OUT_SHARE, recipe.eval_tokens)
        if not training.tokens:
            raise ValueError("DATA is too short to hold some out: add more, or pass --validation")
        prose = Examples.read([general_domain], tokenizer, scratch).sequences(min(context, LORA_CONTEXT))
        sample = prose.sample(round(_GENERAL_SHARE * recipe.eval_tokens))
        return cls(training, validation.sample(recipe.eval_tokens), sample, fingerprint)


def _check_apart(paths: Sequence[Path], held_out: Sequence[Path]) -> None:
    for path, other in ((path, other) for path in paths for other in held_out):
        if other.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(other.resolve()):
            raise ValueError(f"{path} overlaps --validation, which must not be trained on: name files apart")


def _usual_context(examples: Examples) -> int:
    """Return the context that holds every chat, within limits."""
    longest = int(examples.chat_lengths.max(initial=0))
    return min(max(-(-longest // 64) * 64, LORA_CONTEXT), _LONGEST_CONTEXT)


def _warn_of_losses(name: str, examples: Examples, context: int, longest_context: int | None) -> None:
    lengths = examples.chat_lengths
    if count := examples.unanswered:
        warnings.warn(f"chats in {name} that have no answer are left out: {count:,}", stacklevel=1)
    if cut := int((lengths > context).sum()):
        longest = int(lengths.max())
        advice = f": --context {longest} would keep them whole" * (longest <= (longest_context or longest))
        warnings.warn(
            f"{cut:,} of the {len(lengths):,} chats in {name} exceed {context:,} tokens, so their later "
            f"answers do not see their start{advice}",
            stacklevel=1,
        )

"""A run's training and validation tokens: which files they come from, and what is held out."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from turnout.data.corpus import Corpus, Tokens
from turnout.data.splits import held_out_files
from turnout.data.text import check_field, find_domains
from turnout.data.tokenizers import ByteTokenizer, Tokenizer
from turnout.data.windows import MixedWindows, TrainingWindows, spread_window_starts


@dataclass(frozen=True)
class Sources:
    """The files and folders that a run reads.

    Attributes:
        validation: with none, the last tenth of each text is held out.
        left_out: files under `texts` that are neither trained nor validated on.
    """

    texts: Sequence[Path] = ()
    validation: Sequence[Path] = ()
    left_out: Sequence[Path] = ()
    text_field: str | None = None
    json_as_text: bool = False

    def with_splits_found(self) -> Self:
        """Check the files of a new run, and hold out those that a folder names for validation or testing."""
        check_field([*self.texts, *self.validation], self.text_field)
        validation, tests = list[Path](), list[Path]()
        for text, domain in zip(self.texts, find_domains(self.texts), strict=False):
            more_validation, more_tests = held_out_files(domain.files, text if text.is_dir() else text.parent)
            validation, tests = validation + more_validation, tests + more_tests
        named = (Path(text.name) for text in self.texts)
        if file := next(chain(*held_out_files(named, Path())), None):
            advice = "if it is for validation, pass it as --validation"
            warnings.warn(f"the run trains on {file}: {advice}", stacklevel=1)
        chosen = self.validation or validation or tests
        return replace(
            self, validation=chosen, left_out=[one for one in validation + tests if one not in chosen]
        )


@dataclass(frozen=True)
class TrainingData:
    training: Mapping[str, Tokens]
    validation: Mapping[str, Tokens]
    tokenizer: Tokenizer
    fingerprint: str

    @classmethod
    def read(cls, sources: Sources, tokenizer: Tokenizer, scratch: Path | None = None) -> Self:
        def corpus(paths: Sequence[Path], without: Sequence[Path]) -> Corpus:
            domains = find_domains(
                paths, sources.text_field, json_as_text=sources.json_as_text, without=without
            )
            if empty := next((one.name for one in domains if paths and without and not one.files), None):
                raise ValueError(f"all of {empty} is held out for validation, so leave it out of TEXT")
            return Corpus.build(
                domains,
                tokenizer,
                scratch,
                cache=token_folder(tokenizer),
                takes_shards=not sources.json_as_text,
            )

        if not sources.validation:
            parts, validation = (whole := corpus(sources.texts, sources.left_out)).split()
            return cls(dict(zip(whole.domains, parts, strict=True)), validation, tokenizer, whole.fingerprint)
        held_out = corpus(sources.validation, ())
        if short := next((name for name, tokens in held_out.domains.items() if len(tokens) < 2), None):
            raise ValueError(f"{short} has a single token, which leaves nothing to predict")
        training = corpus(sources.texts, [*sources.validation, *sources.left_out])
        return cls(training.domains, held_out.domains, tokenizer, training.fingerprint + held_out.fingerprint)

    def windows(
        self, context: int, seed: int, weights: Mapping[str, float]
    ) -> TrainingWindows | MixedWindows:
        """Draw windows evenly from all the tokens, or from each domain in proportion to its weight."""
        opening = self.tokenizer.opening
        if not weights:
            return TrainingWindows(list(self.training.values()), context, seed, opening)
        if weights.keys() != self.training.keys():
            given, needed = (", ".join(map(repr, names)) for names in (weights, self.training))
            raise ValueError(f"domain_weights must have a weight for each of {needed}, and has {given}")
        used = [name for name in self.training if weights[name]]
        windows = [TrainingWindows([self.training[name]], context, seed, opening) for name in used]
        return MixedWindows(windows, [weights[name] for name in used])

    def tokens_per_byte(self, context: int, max_tokens: int) -> float:
        """Divide the tokens that `evaluate` predicts by the UTF-8 bytes of their text, or return 0."""
        tokenizer, predicted, total = self.tokenizer, 0, 0
        context -= len(tokenizer.opening)
        all_starts = spread_window_starts(self.validation.values(), context, max_tokens)

        def size(tokens: Tokens) -> int:
            text = tokens[tokens != tokenizer.end_of_document]
            return (
                len(text)
                if isinstance(tokenizer, ByteTokenizer)
                else len(tokenizer.decode(text.tolist()).encode())
            )

        for tokens, starts in zip(self.validation.values(), all_starts, strict=True):
            # Decoding the first token too keeps the space that some tokenizers drop from a text's start.
            for window in (np.asarray(tokens[start : start + context + 1]) for start in starts):
                predicted, total = predicted + len(window) - 1, total + size(window) - size(window[:1])
        return predicted / total if total > 0 else 0.0


def token_folder(tokenizer: Tokenizer) -> Path | None:
    """Return the folder that keeps tokens between runs, or None if there is no need or no place for it."""
    if isinstance(tokenizer, ByteTokenizer):
        return None
    from huggingface_hub import cached_assets_path

    try:
        folder = cached_assets_path("turnout", subfolder="tokens")
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None

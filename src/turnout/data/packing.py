"""Examples for fine-tuning: tokenised on disk, split into training and validation, and packed into rows."""

import hashlib
import tempfile
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from jaxtyping import Int64
from numpy.typing import NDArray
from torch import Tensor

from turnout.data.answers import chat_tokens
from turnout.data.examples import Chat
from turnout.data.text import Document, Domain
from turnout.data.tokenizers import PretrainedTokenizer
from turnout.model.mtp import NO_TARGET

PADDING = -1
_ENTRY = np.dtype([("token", np.uint32), ("is_target", np.bool_)])

Spans = NDArray[np.int64]  # rows of (document, start, end, first target), within all the tokens


@dataclass(frozen=True)
class Examples:
    """Tokenised documents in a memory-mapped file.

    Attributes:
        bounds: document d has the `entries` from bounds[d] to bounds[d + 1].
        unanswered: how many chats were left out, because they have no answer.
    """

    entries: NDArray[np.void]
    bounds: NDArray[np.int64]
    is_chat: NDArray[np.bool_]
    opening: Sequence[int]
    fingerprint: str
    unanswered: int

    @classmethod
    def read(
        cls, domains: Sequence[Domain], tokenizer: PretrainedTokenizer, scratch: Path | None = None
    ) -> Self:
        digest, bounds, is_chat, unanswered = hashlib.sha256(), [0], [], 0
        with tempfile.TemporaryFile(dir=scratch) as file:
            for domain in domains:
                before, skipped = len(bounds), unanswered
                for document in domain.documents():
                    for piece in _entries(document, tokenizer):
                        file.write(data := piece.tobytes())
                        digest.update(data)
                    if (end := file.tell() // _ENTRY.itemsize) == bounds[-1]:
                        unanswered += isinstance(document, Chat)
                        continue
                    bounds.append(end)
                    is_chat.append(isinstance(document, Chat))
                    digest.update(str(end).encode())
                if len(bounds) == before:
                    lacking = "chat with an answer from the assistant" if unanswered > skipped else "text"
                    raise ValueError(f"{domain.name} holds no {lacking}")
            file.flush()
            entries = np.asarray(np.memmap(file, _ENTRY, mode="r"))
        arrays = np.array(bounds), np.array(is_chat)
        return cls(entries, *arrays, tokenizer.opening, digest.hexdigest(), unanswered)

    @property
    def chat_lengths(self) -> NDArray[np.int64]:
        """The tokens that a model reads of each chat. The last of a document is only a target."""
        return np.diff(self.bounds)[self.is_chat] - 1 + len(self.opening)

    def sequences(self, context: int) -> "Sequences":
        """Cut the documents into sequences of at most `context` tokens. Each target is in one of them."""
        size, spans = max(1, context - len(self.opening)), list[tuple[int, ...]]()
        for number, (begin, end) in enumerate(pairwise(self.bounds.tolist())):
            if self.is_chat[number]:
                windows = _chat_windows(np.flatnonzero(self.entries["is_target"][begin:end]), size)
            else:
                starts = range(0, last := end - begin - 1, size)
                windows = ((start, min(start + size, last), start + bool(start)) for start in starts)
            spans += ((number, *(begin + place for place in window)) for window in windows)
        return Sequences(self, np.array(spans, np.int64).reshape(-1, 4), context)


def _chat_windows(targets: NDArray[np.intp], size: int) -> Iterator[tuple[int, int, int]]:
    """Cover a chat's targets with overlapping windows, so that an answer sees what just preceded it."""
    while len(targets):
        count = np.searchsorted(targets, max(size, targets[0] + size // 2), side="right")
        first, last, targets = int(targets[0]), int(targets[count - 1]), targets[count:]
        if last:
            yield max(0, last - size), last, first


def _entries(document: Document, tokenizer: PretrainedTokenizer) -> Iterator[NDArray[np.void]]:
    def entries(tokens: NDArray[np.integer], is_target: NDArray[np.bool_] | bool) -> NDArray[np.void]:
        result = np.empty(len(tokens), _ENTRY)
        result["token"], result["is_target"] = tokens, is_target
        return result

    if not isinstance(document, Chat):
        last = None
        for tokens in filter(len, map(tokenizer.encode, document)):
            yield entries(last := tokens, True)
        if last is not None and last[-1] != tokenizer.end_of_document:
            yield entries(np.array([tokenizer.end_of_document]), True)
    elif document.messages:
        tokens, is_answer = chat_tokens(document, tokenizer)
        if is_answer[1:].any():
            yield entries(tokens, is_answer)[: np.flatnonzero(is_answer)[-1] + 1]


@dataclass(frozen=True)
class Sequences:
    """Pieces of examples, each of which a model reads from its start."""

    examples: Examples
    spans: Spans
    context: int

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.spans[:, 2] - self.spans[:, 1] + len(self.examples.opening)

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def split(self, share: float, most_tokens: int) -> tuple[Self, Self]:
        """Set aside evenly spread sequences, and return the others and those. A chat stays in one part."""
        documents = self.spans[:, 0]
        is_first = ~self.examples.is_chat[documents] | (np.diff(documents, prepend=-1) != 0)
        units, total = is_first.cumsum() - 1, int(is_first.sum())
        count = max(1, int(total * min(share, most_tokens / max(self.tokens, 1))))
        is_aside = np.isin(units, ((np.arange(count) + 0.5) * (total / count)).astype(np.int64))
        return replace(self, spans=self.spans[~is_aside]), replace(self, spans=self.spans[is_aside])

    def sample(self, most_tokens: int) -> Self:
        return self if self.tokens <= most_tokens else self.split(1, most_tokens)[1]

    def tensor(self, number: int) -> Int64[Tensor, "3 length"]:
        """Return a sequence's tokens, their positions, and the target that follows each."""
        (_, start, end, first_target), examples = self.spans[number], self.examples
        entries, opening = examples.entries[start : end + 1], list(examples.opening)
        tokens = np.concatenate([np.array(opening, np.int64), entries["token"].astype(np.int64)])
        is_target = np.concatenate([np.zeros(len(opening), bool), entries["is_target"]])
        is_target[: len(opening) + first_target - start] = False  # the sequence before has those
        targets = np.where(is_target, tokens, NO_TARGET)[1:]
        return torch.from_numpy(np.stack([tokens[:-1], np.arange(len(targets)), targets]))

    def rows(self, *, packed: bool) -> "Rows":
        alone = [[number] for number in range(len(self.spans))]
        return Rows(self, _best_fit(self.lengths.tolist(), self.context) if packed else alone)


def _best_fit(lengths: Sequence[int], context: int) -> list[list[int]]:
    """Put each sequence, longest first, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # ascending: those that some row has
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        if (place := bisect_left(rooms, lengths[number])) == len(rooms):
            rows.append(row := [])
            room = context
        else:
            row = by_room[room := rooms[place]].pop()
            if not by_room[room]:
                del rooms[place]
        row.append(number)
        if not by_room[room := room - lengths[number]]:
            insort(rooms, room)
        by_room[room].append(row)
    return rows


@dataclass(frozen=True)
class Rows:
    """Sequences that share rows. Their positions start again, which keeps attention within each."""

    sequences: Sequences
    members: list[list[int]]

    def __len__(self) -> int:
        return len(self.members)

    def batch(self, numbers: Sequence[int]) -> Int64[Tensor, "rows 3 length"]:
        """Stack rows of tokens, positions and targets. Shorter ones end in a sequence of `PADDING`."""
        rows = [torch.cat(list(map(self.sequences.tensor, self.members[number])), 1) for number in numbers]
        length = max(row.shape[1] for row in rows)
        padding = torch.stack(
            [torch.full((length,), PADDING), torch.arange(length), torch.full((length,), NO_TARGET)]
        )
        return torch.stack([torch.cat([row, padding[:, : length - row.shape[1]]], 1) for row in rows])


@dataclass(frozen=True)
class ShuffledRows:
    """Endless training rows. Row n depends only on n and the seed, so resuming needs no state."""

    rows: Rows
    seed: int

    @property
    def tokens(self) -> int:
        return self.rows.sequences.tokens

    def batch(self, first: int, count: int) -> Int64[Tensor, "count 3 length"]:
        places = (divmod(number, len(self.rows)) for number in range(first, first + count))
        return self.rows.batch([_order(len(self.rows), self.seed, epoch)[index] for epoch, index in places])


@lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)

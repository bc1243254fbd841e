"""`Sample`: a bounded number of tokens and the experts that each was routed to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt
from safetensors.numpy import save

from turnout._files import open_tensors, replacing
from turnout._validation import FormatNumber, reading
from turnout.record.record import Record


class Passage(NamedTuple):
    """One sampled sequence. `experts` is [layers, tokens, top_k]."""

    domain: str
    tokens: list[int]
    pieces: list[str]
    experts: NDArray[np.int32]


class SampleText(BaseModel):
    """Each sampled sequence's domain and length, each token's id, and the piece of text that it adds."""

    format: FormatNumber = 1
    passages: list[tuple[str, PositiveInt]]
    tokens: list[int]
    pieces: list[str]


@dataclass(frozen=True, eq=False)
class Sample:
    """Tokens and their routes. `experts` is [layers, tokens, top_k], largest gate first, -1 for none."""

    text: SampleText
    experts: NDArray[np.signedinteger]

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> "Sample":
        text = SampleText(
            passages=[(passage.domain, len(passage.tokens)) for passage in passages],
            tokens=[token for passage in passages for token in passage.tokens],
            pieces=[piece for passage in passages for piece in passage.pieces],
        )
        experts = np.concatenate([passage.experts for passage in passages], axis=1)
        return cls(text, experts.astype(np.min_scalar_type(-1 - experts.max(initial=0))))

    def spans(self) -> dict[str, list[range]]:
        """Map each domain to the token index ranges of its sequences in the sample."""
        spans: dict[str, list[range]] = {}
        start = 0
        for domain, length in self.text.passages:
            spans.setdefault(domain, []).append(range(start, start + length))
            start += length
        return spans

    def changed_routes(self, other: "Sample") -> NDArray[np.bool_] | None:
        """Whether each token's set of experts differs, [layers, tokens]. None if the sequences differ."""
        lengths = [[length for _, length in sample.text.passages] for sample in (self, other)]
        if self.text.tokens != other.text.tokens or lengths[0] != lengths[1]:
            return None
        if self.experts.shape != other.experts.shape:
            return np.ones(self.experts.shape[:2], bool)
        return (np.sort(self.experts) != np.sort(other.experts)).any(-1)

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_bytes(save({"experts": self.experts}, {"turnout": self.text.model_dump_json()}))

    @classmethod
    def load(cls, path: Path, record: Record) -> "Sample":
        with reading(path), open_tensors(path, "np") as file:
            text = SampleText.model_validate_json((file.metadata() or {}).get("turnout", "{}"))
            experts = file.get_tensor("experts")
        tokens = sum(length for _, length in text.passages)
        fits = experts.shape[:-1] == (len(record.layers), tokens) and len(text.pieces) == tokens
        if not fits or (experts.max((1, 2)) >= [layer.num_experts for layer in record.layers]).any():
            raise ValueError(f"{path} does not belong to the record beside it")
        return cls(text, experts)

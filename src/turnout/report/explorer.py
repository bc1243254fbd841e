"""The data behind the report's token explorer, which colours an audit's text by expert, layer by layer."""

from typing import Any

import numpy as np

from turnout.audit.patterns import frequent_pairs, typical_tokens
from turnout.audit.sample import Sample
from turnout.record.record import Record
from turnout.report.printing import printable

_TYPICAL_TOKENS, _PAIRS = 6, 10
# These keep the page small at any number of layers and experts.
_MOST_PASSAGES, _LONGEST_PASSAGE, _MOST_SHOWN_CHOICES = 6, 400, 1 << 19


def explorer_data(record: Record, sample: Sample) -> dict[str, Any]:
    """Build the JSON for explorer.js. `words` holds each token's text once, and the rest indexes it."""
    numbers: dict[str, int] = {}
    pieces = sample.text.pieces
    words = np.array([numbers.setdefault(piece, len(numbers)) if piece else -1 for piece in pieces])
    spans = dict(list(sample.spans().items())[:_MOST_PASSAGES])
    room = min(_LONGEST_PASSAGE, _MOST_SHOWN_CHOICES // (len(spans) * sample.experts[:, 0].size))
    passages, shown = [], []
    for domain, sequences in spans.items():
        positions = [(at, at == span.start) for span in sequences[:room] for at in span[:room]][:room]
        positions = [(at, is_first) for at, is_first in positions if words[at] >= 0]
        starts = [index for index, (_, is_first) in enumerate(positions) if is_first and index]
        passage = [int(words[at]) for at, _ in positions]
        passages.append({"domain": printable(domain), "words": passage, "starts": starts})
        shown += [at for at, _ in positions]
    layers = [
        {
            "tokens": layer.tokens,
            "counts": layer.counts,
            "typical": typical_tokens(choices, words, layer.num_experts, _TYPICAL_TOKENS),
            "pairs": [
                [*pair[:3], round(pair.lift, 1)]
                for pair in frequent_pairs(choices, layer.num_experts, _PAIRS)
            ],
            "choices": choices[shown, : layer.top_k].tolist(),
        }
        for layer, choices in zip(record.layers, sample.experts, strict=True)
    ]
    texts = [printable(word, keep="\n\t") for word in numbers]
    return {"words": texts, "passages": passages, "layers": layers}

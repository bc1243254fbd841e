"""The model and the texts on which compression is measured."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchmarks.granite import GRANITE
from turnout.cli.progress import logged_stage
from turnout.compress.pipeline import loaded_parent
from turnout.compress.step_cache import StepCache
from turnout.data.calibration import CalibrationText
from turnout.data.text import find_domains
from turnout.loading import open_model
from turnout.model.tensors import copied, put, saved_tensors
from turnout.saved.models import Loading, SavedModel

PAGE = Path("docs/compression.md")
CONTEXT, CALIBRATION_TOKENS, HELD_OUT_TOKENS, HELD_OUT_CHARACTERS = 512, 4096, 2048, 40_000


def protocol_arguments(description: str, page: Path = PAGE) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("prose", type=Path, help="the second text is Python's standard library")
    parser.add_argument("--text", action="append", choices=["prose", "code"], help="by default both")
    parser.add_argument(
        "--store",
        type=Path,
        default=Path("runs/compression"),
        help="finished steps; delete it when the code changes",
    )
    parser.add_argument("--write", action="store_true", help=f"put the tables into {page}")
    return parser


def in_float32(model: nn.Module) -> nn.Module:
    """The same weights. Activations in bfloat16 would move the perplexity by half a percent, at random."""
    wide = copied(model)
    for names, tensor in saved_tensors(wide):
        put(wide, names, tensor.float())
    return wide


@dataclass
class Bench:
    """Granite, and one text."""

    source: SavedModel
    parent: nn.Module
    steps: StepCache

    @classmethod
    def on_each_text(cls, options: argparse.Namespace) -> dict[str, "Bench"]:
        source = open_model(GRANITE, Loading("cpu"))
        parent, benches = loaded_parent(source), {}
        code = "".join("".join(document) for document in find_domains([])[1].documents())
        texts = {"prose": options.prose.read_text(encoding="utf-8"), "code": code}
        for name in options.text or texts:
            (folder := options.store / name).mkdir(parents=True, exist_ok=True)
            (start := folder / "start.txt").write_text(texts[name][:-HELD_OUT_CHARACTERS], encoding="utf-8")
            (end := folder / "end.txt").write_text(texts[name][-HELD_OUT_CHARACTERS:], encoding="utf-8")
            sizes = {"context": CONTEXT, "max_tokens": CALIBRATION_TOKENS, "eval_tokens": HELD_OUT_TOKENS}
            samples = CalibrationText.read(
                find_domains([start]), find_domains([end]), source.tokenizer, folder, **sizes
            )
            benches[name] = cls(source, parent, StepCache(folder, samples, stage=logged_stage))
        return benches

    @cached_property
    def remembering(self) -> nn.Module:
        """The parent, which answers the same tokens from memory: every child is compared with it."""
        twin, answers = copied(self.parent), {}

        def forward(input_ids: Tensor, **options: Any) -> Any:
            if (key := input_ids.numpy().tobytes()) not in answers:
                answers[key] = in_float32(self.parent)(input_ids, **options)
            return answers[key]

        twin.forward = forward
        return twin

    def kept(self, key: str, measure: Callable[[], Any]) -> Any:
        """What the store has is not measured again."""
        path = self.steps.folder / "results.json"
        if key not in (known := json.loads(path.read_text()) if path.exists() else {}):
            value = measure()
            known = (json.loads(path.read_text()) if path.exists() else {}) | {key: value}
            path.write_text(json.dumps(known))
        return known[key]

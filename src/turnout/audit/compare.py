"""Comparing two routing audits, including each token's chosen experts if both saved a token sample."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from turnout._folder import Folder
from turnout._output import is_gguf
from turnout._validation import read_json
from turnout.audit.audit import Audit, Source
from turnout.record.comparison import Comparison, compare
from turnout.record.record import Record


class _Printed(BaseModel):
    """The `source` key that `--json` adds to a record. In another program's file it may hold anything."""

    source: Source | Any = Field(default=None, union_mode="left_to_right")


def saved_audits(a: Path, b: Path) -> list[Audit] | None:
    """Load two audits from record files or folders. None if neither has a record: both may be models."""
    if is_gguf(a) or is_gguf(b):
        return None
    files = [path if path.is_file() or path.suffix == ".json" else Folder(path).record for path in (a, b)]
    if not (any(file.is_file() for file in files) or ".json" in (a.suffix, b.suffix)):
        return None
    for path, file in zip((a, b), files, strict=True):
        if not file.is_file():
            hint = ": to run two models, give some TEXT" if path.is_dir() else ""
            raise FileNotFoundError(f"there is no record at {path}{hint}")
    return list(map(_saved_audit, files))


def _saved_audit(file: Path) -> Audit:
    folder = Folder(file.parent)
    if file == folder.record and folder.sample.exists():
        return Audit.load(folder)
    record = Record.load(file)
    source = read_json(_Printed, file).source
    return Audit(source if isinstance(source, Source) else Source(name=str(file)), record)


def compare_audits(a: Audit, b: Audit) -> Comparison:
    result = compare(a.record, b.record)
    if a.source.dtype != b.source.dtype and a.source.dtype and b.source.dtype:
        result.warnings.append(
            f"the dtypes differ ({a.source.dtype} in A, {b.source.dtype} in B): rounding alone changes routes"
        )
    if not (a.sample and b.sample):
        return result
    changed = a.sample.changed_routes(b.sample)
    if changed is None:
        result.warnings.append(
            "A and B saw different tokens, so routes cannot be compared: that takes the same text, "
            "tokenizer, --context and --max-tokens"
        )
        return result
    shares = dict(zip((layer.name for layer in a.record.layers), changed.mean(1).tolist(), strict=True))
    for layer in result.layers:
        layer.changed_routes = shares[layer.name]
    result.changed_routes = sum(shares[layer.name] for layer in result.layers) / len(result.layers)
    result.changed_in_any_layer = float(changed.any(0).mean())
    result.compared_tokens = changed.shape[1]
    return result

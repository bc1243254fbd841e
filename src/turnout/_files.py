"""Turnout's own files: a crash leaves the old one or the new one, and a damaged one is named."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` if the block ends without an error."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # safetensors leaves a file that only its owner can read
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def shard_folder(path: Path, tag: str) -> Path:
    """Where one save of the checkpoint `path` keeps the ranks' own tensors. A tag is 8 hexadecimal digits."""
    return path.with_name(f"{path.name}.shards-{tag}")


def shard_folders(path: Path) -> list[Path]:
    """Also those of earlier and of interrupted saves."""
    return list(path.parent.glob(shard_folder(Path(glob.escape(path.name)), "[0-9a-f]" * 8).name))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def open_tensors(path: Path, framework: str = "pt") -> Iterator[Any]:
    try:
        with safe_open(path, framework=framework) as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error

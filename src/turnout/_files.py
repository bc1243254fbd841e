"""Turnout's own files: a crash leaves the old one or the new one, and a damaged one is named."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

_MARKS_OF_A_MODEL = ("config.json", "turnout.json")  # they arrive last


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` if the block ends without an error."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    # A folder of its own, because safetensors writes to yet another file beside the one that it is given.
    draft = _draft_of(path) / path.name
    try:
        draft.parent.mkdir()
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        _settle(draft, mode)
        draft.replace(path)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def remove_drafts(path: Path) -> None:
    """Those that a killed writer has left. No other may be writing to `path`."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(stale, ignore_errors=True)


@contextmanager
def exclusively(folder: Path, refusal: str) -> Iterator[None]:
    """Make the folder, and be its only writer during the block."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(refusal) from None
    with lock:
        yield


def check_new_folder(path: Path, *sources: str) -> None:
    """Drafts that a killed command has left there do not count."""
    if path.exists() and (not path.is_dir() or set(path.iterdir()) - set(path.glob(".*.partial"))):
        raise FileExistsError(f"{path} is not an empty folder: remove it, or pass another --out")
    check_outside(path, *sources)
    nearest_folder(path)


def check_outside(path: Path, *sources: str) -> None:
    """`sources` are the models that it is made from, which must stay as they are."""
    for source in sources:
        if Path(source).is_dir() and path.resolve().is_relative_to(Path(source).resolve()):
            raise ValueError(f"--out lies in {source}, which is never changed: pass another folder")


def work_folder_of(path: Path) -> Path:
    """For what `new_folder(path)` is made from. The folder above a mount point may be read-only."""
    return path / ".work.partial" if path.exists() else path.with_name(f".{path.name}.work.partial")


def nearest_folder(path: Path) -> Path:
    """For scratch files on the same disk. The system's temporary folder may be memory."""
    nearest = next(one for one in (path.resolve(), *path.resolve().parents) if one.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and --out needs a folder there")
    return nearest


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `path`, which must be absent or empty, if the block ends well."""
    check_new_folder(path)
    # A folder that exists is filled and not replaced: it may be a mount point, or someone's working folder.
    exists = path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(stem := path / "new" if exists else path)
    remove_drafts(stem)
    draft.mkdir()
    try:
        yield draft
        files = sorted(draft.iterdir(), key=lambda file: file.name in _MARKS_OF_A_MODEL)
        for file in filter(Path.is_file, draft.rglob("*")):
            _settle(file, draft.stat().st_mode & 0o666)
        for source, target in [(file, path / file.name) for file in files] if exists else [(draft, path)]:
            source.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _settle(path: Path, mode: int) -> None:
    path.chmod(mode)  # safetensors leaves a file that only its owner can read
    with path.open("rb+") as file:
        os.fsync(file.fileno())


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

"""Atomic writes of files and folders, which survive a crash, and checks of a command's --out."""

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

_MARKS_OF_A_MODEL = ("config.json", "turnout.json")  # moved last, so a partial folder is no model


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block ends without an error."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    # A folder of its own, because safetensors writes to yet another file beside the one that it is given.
    draft = _draft_of(path) / path.name
    try:
        draft.parent.mkdir()
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        _chmod_and_sync(draft, mode)
        draft.replace(path)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def remove_drafts(path: Path) -> None:
    """Delete the temporary files that a killed writer of `path` left. No other writer may be running."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(stale, ignore_errors=True)


@contextmanager
def exclusively(folder: Path, refusal: str) -> Iterator[None]:
    """Make the folder and lock it for the block. If it is already locked, fail with the text `refusal`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(refusal) from None
    with lock:
        yield


def check_new_folder(path: Path, *sources: str) -> None:
    """Raise unless `path` is an absent or empty folder outside `sources`. Partial files are ignored."""
    if path.exists() and (not path.is_dir() or set(path.iterdir()) - set(path.glob(".*.partial"))):
        raise FileExistsError(f"{path} is not an empty folder: remove it, or pass another --out")
    check_outside(path, *sources)
    nearest_folder(path)


def check_outside(path: Path, *sources: str) -> None:
    """Refuse an output path inside any of the input models, `sources`, which must stay as they are."""
    for source in sources:
        if Path(source).is_dir() and path.resolve().is_relative_to(Path(source).resolve()):
            raise ValueError(f"--out lies in {source}, which is never changed: pass another folder")


def work_folder_of(path: Path) -> Path:
    """Name the scratch folder for `path`: inside it if it exists, as its parent may be read-only."""
    return path / ".work.partial" if path.exists() else path.with_name(f".{path.name}.work.partial")


def nearest_folder(path: Path) -> Path:
    """Find the nearest existing folder, for scratch files. The system's temporary folder may be in RAM."""
    nearest = next(filter(Path.exists, (path.resolve(), *path.resolve().parents)))
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and --out needs a folder there")
    return nearest


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder whose contents move to `path` (absent or empty) unless the block raises."""
    check_new_folder(path)
    # A folder that exists is filled and not replaced: it may be a mount point, or someone's working folder.
    exists = path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(stem := path / "new" if exists else path)
    remove_drafts(stem)
    draft.mkdir()
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _chmod_and_sync(file, draft.stat().st_mode & 0o666)
        if exists:
            for file in sorted(draft.iterdir(), key=lambda file: file.name in _MARKS_OF_A_MODEL):
                file.rename(path / file.name)
        else:
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _chmod_and_sync(path: Path, mode: int) -> None:
    path.chmod(mode)  # safetensors leaves a file that only its owner can read
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def shard_folder(path: Path, tag: str) -> Path:
    """Name the folder of per-rank shards for one save of the checkpoint `path`. A tag is 8 hex digits."""
    return path.with_name(f"{path.name}.shards-{tag}")


def shard_folders(path: Path) -> list[Path]:
    """List a checkpoint's shard folders, including those of earlier and of interrupted saves."""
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

"""Atomic writes of files, which survive a crash, and opening safetensors files."""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)  # errors of `write`, which name no file


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block ends without an error."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    # A folder of its own, because safetensors writes to yet another file beside the one that it is given.
    draft = _draft_of(path) / path.name
    try:
        with errors_name(path, draft, draft.parent):
            draft.parent.mkdir()
            draft.touch()
            mode = draft.stat().st_mode
            yield draft
            chmod_and_sync(draft, mode)
            draft.replace(path)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def remove_drafts(path: Path) -> None:
    """Delete the temporary files that a killed writer of `path` left. No other writer may be running."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(stale, ignore_errors=True)


@contextmanager
def errors_name(path: Path, *drafts: Path) -> Iterator[None]:
    """Make the block's errors name `path`, which the user knows, in place of its temporary `drafts`."""

    def renamed(text: str) -> str:
        for draft in drafts:
            text = text.replace(str(draft.absolute()), str(path)).replace(str(draft), str(path))
        return text

    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.strerror:
            filename = error.filename or (path if error.errno in _NO_ROOM else None)
            error.filename = filename and renamed(str(filename))
        elif error.args and isinstance(error.args[0], str):
            error.args = (renamed(error.args[0]), *error.args[1:])
        raise


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def chmod_and_sync(path: Path, mode: int) -> None:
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


def as_utf8(name: str) -> str:
    """Make a file's name fit for JSON. Bytes that are not UTF-8, as from an old archive, become "?"."""
    return name.encode(errors="replace").decode()


def is_utf8(path: str | Path) -> bool:
    return as_utf8(str(path)) == str(path)


@contextmanager
def open_tensors(path: Path, framework: str = "pt") -> Iterator[Any]:
    options: dict[str, Any] = {} if is_utf8(path) else {"backend": "pread"}  # torch maps only such paths
    try:
        with safe_open(path, framework=framework, **options) as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error

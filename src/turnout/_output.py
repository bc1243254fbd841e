"""A command's --out: checked and reserved before the work, and filled only with a finished result."""

import gc
import os
import secrets
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from turnout._files import chmod_and_sync, errors_name, remove_drafts
from turnout._units import in_bytes

_MARKS_OF_A_MODEL = ("config.json", "turnout.json")  # moved last, so a partial folder is no model
_LOCK, _FINISHED = ".lock", ".finished"


@dataclass
class Output:
    """A reserved `path`. The result is written to `draft`, and intermediate files to `scratch`.

    `path` and `draft` are folders, or GGUF files if the name says so.
    """

    path: Path
    scratch: Path
    is_resumable: bool = False  # whether `scratch` is worth keeping after a failure

    @property
    def draft(self) -> Path:
        return self.scratch / ("result.gguf" if is_gguf(self.path) else "result")

    def keep_on_failure(self) -> None:
        """Mark the draft as finished work, which a failure of the remaining steps must not delete."""
        (self.scratch / _FINISHED).touch()  # a file, so that it holds for a killed command too


def is_gguf(path: str | Path) -> bool:
    """Whether a MODEL or an --out names a GGUF file. Some folders have such a name too."""
    return Path(path).suffix.lower() == ".gguf" and not os.path.isdir(path)  # noqa: PTH112 (it never raises)


@contextmanager
def reserved(path: Path, *sources: str) -> Iterator[Output]:
    """Reserve a new file, or an absent or empty folder, outside the input models, `sources`.

    The draft moves there when the block ends. It must let go of what it loaded from the draft, as Windows
    cannot move a file that is mapped.
    """
    _check_empty(path)
    check_outside(path, *sources)
    with ExitStack() as stack:
        # An existing folder is filled, not replaced: it may be a mount point, or have a read-only parent.
        target = Path(os.path.realpath(path)) if is_gguf(path) and path.is_symlink() else path
        is_filled = os.path.lexists(target)
        scratch = path / ".work.partial" if is_filled else target.with_name(f".{target.name}.work.partial")
        writable_folder(path)
        stack.enter_context(_folders_for(scratch, path))
        with errors_name(path, scratch):
            stack.enter_context(exclusively(scratch, f"another command is writing to {path}"))
        output = Output(path, scratch)
        try:
            _put_away_draft(output)  # that of a killed command
            output.is_resumable = any(entry.name != _LOCK for entry in scratch.iterdir())
            _check_empty(path)  # another command may have finished in the meantime
            remove_drafts(path / "new")  # where the first release put it
            with errors_name(path, output.draft, scratch):
                if not is_gguf(path):
                    output.draft.mkdir()
                yield output
                output.keep_on_failure()
                gc.collect()  # models hold reference cycles
                _publish(output.draft, target)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the models too
            gc.collect()
            _salvage(output)
            raise
        _empty(scratch)


def _check_empty(path: Path) -> None:
    if is_gguf(path) and path.exists():
        raise FileExistsError(f"{path} exists: remove it, or pass another --out")
    if path.exists() and (not path.is_dir() or set(path.iterdir()) - set(path.glob(".*.partial"))):
        raise FileExistsError(f"{path} is not an empty folder: remove it, or pass another --out")


@contextmanager
def _folders_for(scratch: Path, path: Path) -> Iterator[None]:
    """Create `scratch` and its parents. Afterwards remove those that are new and still empty."""
    real = Path(os.path.realpath(scratch))
    new_parents = [parent for parent in real.parents if not parent.exists()]
    try:
        real.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot write to {path}: {error.strerror}") from error
    is_ours = True
    try:
        yield
    except BlockingIOError:
        is_ours = False
        raise
    finally:
        with suppress(OSError):
            if is_ours:
                (real / _LOCK).unlink(missing_ok=True)  # only now: Windows cannot remove an open file
                for folder in (real, *new_parents):
                    folder.rmdir()


def _publish(draft: Path, path: Path) -> None:
    for file in filter(Path.is_file, (draft, *draft.rglob("*"))):
        chmod_and_sync(file, draft.parent.stat().st_mode & 0o666)
    _check_empty(path)
    if not path.exists():
        draft.rename(path)
        return
    with ExitStack() as undo:
        for file in sorted(draft.iterdir(), key=lambda file: file.name in _MARKS_OF_A_MODEL):
            undo.callback(file.rename(path / file.name).rename, file)
        undo.pop_all()


def kept_name(path: Path, suffix: str = "") -> Path:
    """Name a new, visible place beside `path`, for work that would otherwise be lost."""
    home = Path(os.path.abspath(path))  # noqa: PTH100 (it names ".", and follows no link)
    return home.with_name(f"{home.name}.kept-{secrets.token_hex(2)}{suffix}")


def _put_away_draft(output: Output) -> None:
    """Move a finished draft to where the user will see it, and delete any other."""
    draft, mark = output.draft, output.scratch / _FINISHED
    if mark.exists() and draft.exists():
        try:
            kept = draft.rename(kept_name(output.path, draft.suffix))
        except OSError:
            kept = draft.rename(output.scratch / f"kept-{secrets.token_hex(2)}{draft.suffix}")
        warnings.warn(f"a model was saved before its command failed, and is kept in {kept}", stacklevel=1)
    _remove(draft)
    _remove(mark)


def _salvage(output: Output) -> None:
    """After a failure, keep what took long to make, and say where it is."""
    scratch = output.scratch
    _put_away_draft(output)
    if output.is_resumable:
        message = f"the work so far is in {scratch}: the same command resumes, or you can delete it"
        warnings.warn(message, stacklevel=1)
    else:
        _empty(scratch)


def _empty(scratch: Path) -> None:
    """Delete the intermediate files. Anything that resists is no reason to fail a finished command."""
    for entry in scratch.iterdir():
        if entry.name != _LOCK and not entry.name.startswith("kept-"):
            _remove(entry)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def exclusively(folder: Path, refusal: str) -> Iterator[None]:
    """Make the folder and lock it for the block. If it is already locked, fail with the text `refusal`."""
    Path(os.path.realpath(folder)).mkdir(parents=True, exist_ok=True)  # a link's target may not exist yet
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(refusal) from None
    with lock:
        yield


def check_outside(path: Path, *sources: str) -> None:
    """Refuse an output path inside any of the input models, `sources`, which must stay as they are."""
    for source in sources:
        if Path(source).is_dir() and Path(os.path.realpath(path)).is_relative_to(Path(source).resolve()):
            raise ValueError(f"--out lies in {source}, which is never changed: pass another folder")


def writable_folder(path: Path) -> Path:
    """Find the nearest existing folder at or above `path`, and prove that it takes files.

    It serves for scratch files too, as the system's temporary folder may be in RAM.
    """
    real = Path(os.path.realpath(path))
    try:
        nearest = next(filter(os.path.lexists, (real, *real.parents)))
        if not nearest.is_dir():
            raise NotADirectoryError(None, f"{nearest} is a file, and --out needs a folder there")
        with tempfile.TemporaryFile(dir=nearest):
            return nearest
    except OSError as error:
        raise type(error)(f"cannot write to {path}: {error.strerror}") from error


def check_space(path: Path, size: int) -> None:
    """Raise if the disk that will hold `path` has fewer than `size` free bytes."""
    if size > (free := shutil.disk_usage(writable_folder(path)).free):
        raise OSError(
            f"{path} needs at least {in_bytes(size)} of disk space, and {in_bytes(free)} is free: "
            "make room, or pass another --out"
        )

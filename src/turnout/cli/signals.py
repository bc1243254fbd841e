"""Signal handling that stops a long command at a point from which its work can be saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from turnout._output import Output, reserved


class Stopped(typer.TyperException):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def _handlers() -> dict[int, Any]:
    """Return the SIGINT and SIGTERM handlers, or none off the main thread, which cannot change them."""
    is_main = threading.current_thread() is threading.main_thread()
    return {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}


def _restore(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler)


@contextmanager
def handlers_restored() -> Iterator[None]:
    previous = _handlers()
    try:
        yield
    finally:
        _restore(previous)


@contextmanager
def writing_to(out: Path, *sources: str) -> Iterator[Output]:
    """Reserve a new model's folder. SIGTERM raises meanwhile, as Ctrl-C does, so the command cleans up."""
    if signal.SIGTERM in _handlers():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with reserved(out, *sources) as output:
        yield output


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Defer Ctrl-C and SIGTERM, so that the step can end and be saved. A second signal acts at once.

    After a failure they stay deferred until the command has named its cause: when a rank dies, torchrun
    sends SIGTERM to the others just as they fail.
    """
    previous, received = _handlers(), list[int]()

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, previous[number])

    for number in previous:
        signal.signal(number, note)
    yield received
    _restore(previous)


@dataclass
class Interrupt:
    """Whether Ctrl-C has come. While `is_deferred`, the first one is only noted here."""

    has_come: bool = False
    is_deferred: bool = False


@contextmanager
def caught_interrupt() -> Iterator[Interrupt]:
    """Let Ctrl-C end a `with` block, and not the program."""
    interrupt = Interrupt()

    def note(number: int, frame: object) -> None:
        acts_now, interrupt.has_come = interrupt.has_come or not interrupt.is_deferred, True
        if acts_now:
            raise KeyboardInterrupt

    with handlers_restored():
        try:
            if callable(_handlers().get(signal.SIGINT)):  # a shell's background job ignores it
                signal.signal(signal.SIGINT, note)
            yield interrupt
        except KeyboardInterrupt:
            interrupt.has_come = True

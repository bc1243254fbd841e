"""The callbacks through which long-running work reports its progress to a command."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], object]  # takes the amount of work just done
Stage = Callable[[str, int], AbstractContextManager[Advance]]  # takes a description and the total work


@contextmanager
def silently(description: str, total: int) -> Iterator[Advance]:
    yield lambda amount: None

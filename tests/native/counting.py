"""Counting native calls, since a fast path that declines everything would give the right results too."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from turnout._library import load_library


@contextmanager
def native_calls():
    """Yield the numbers of calls of "step" and of "block"."""
    functions, counts = load_library().functions, Counter()

    def counted(name):
        function = getattr(functions, f"turnout_{name}")
        return patch.object(
            functions, f"turnout_{name}", lambda call: counts.update([name]) or function(call)
        )

    with counted("step"), counted("block"):
        yield counts

"""Measuring how much memory a block of code takes, whatever earlier tests have left in the process."""

import gc
import re
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from turnout.compress.memory import release_freed_memory

on_linux = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads /proc")


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def anonymous_bytes_in_use():
    """Without the freed blocks that glibc keeps, of which there are more the more holes its heap has."""
    release_freed_memory()
    return anonymous_bytes()


@contextmanager
def anonymous_growth():
    """Yield a list that ends up with the most bytes by which that memory has grown in the block."""

    def sample():
        if anonymous_bytes() - start > peak[0]:  # releasing takes milliseconds
            peak[0] = max(peak[0], anonymous_bytes_in_use() - start)

    def keep_sampling():
        while not done.wait(0.001):
            sample()

    gc.collect()  # or the block could grow unseen, by as much as the garbage that goes meanwhile
    start, peak, done = anonymous_bytes_in_use(), [0], threading.Event()
    (sampler := threading.Thread(target=keep_sampling)).start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
    sample()

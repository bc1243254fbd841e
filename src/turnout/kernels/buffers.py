"""A memory pool for large CPU tensors, so that each step reuses the memory of the last.

The C allocator returns large blocks to the system, so each step would fault its weight gradients
in anew, page by page. With many experts that takes longer than computing them.
"""

import math
import mmap
import os
import threading
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
LARGEST_RECYCLED = 32 << 20  # glibc maps larger blocks afresh every time


class BufferPool:
    """Reuses freed memory blocks, and keeps at most as many bytes idle as were ever in use at once.

    Idle blocks are marked free, so the system takes them back when memory runs short.
    """

    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []  # oldest first
        self._bytes_in_use = 0
        self._peak_bytes = 0
        self.reset_lock()

    def reset_lock(self) -> None:
        # Reentrant, because the garbage collector can free a tensor while the lock is held.
        self._lock = threading.RLock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGE:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Sizes within an eighth of each other share blocks.
        unit = max(_HUGE_PAGE, 1 << (size.bit_length() - 4))
        block = self._take(-(-size // unit) * unit)
        # The storage holds this view, so it dies with the last tensor that shares the memory.
        view = memoryview(block)[:size]
        weakref.finalize(view, self._give_back, block).atexit = False
        storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload]

    def empty_like(self, x: Tensor) -> Tensor:
        """Allocate a short-lived tensor. Only those too large for malloc to recycle come from the pool."""
        if x.nbytes < LARGEST_RECYCLED:
            return torch.empty_like(x, memory_format=torch.contiguous_format)
        return self.empty(x.shape, x.dtype)

    def _take(self, size: int) -> mmap.mmap:
        with self._lock:
            block = next((block for block in self._idle[::-1] if len(block) == size), None)
            if block is None:
                block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
                _advise(block, "MADV_HUGEPAGE")
            else:
                self._idle.remove(block)
            self._bytes_in_use += size
            self._peak_bytes = max(self._peak_bytes, self._bytes_in_use)
            return block

    def _give_back(self, block: mmap.mmap) -> None:
        _advise(block, "MADV_FREE")
        with self._lock:
            self._bytes_in_use -= len(block)
            self._idle.append(block)
            while sum(map(len, self._idle)) > self._peak_bytes:
                del self._idle[0]


def _advise(block: mmap.mmap, advice: str) -> None:
    with suppress(AttributeError, OSError):  # only a hint, which not every system takes
        block.madvise(getattr(mmap, advice))


POOL = BufferPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset_lock)

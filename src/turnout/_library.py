"""Loading the compiled CPU kernel, which comes in one variant per instruction set."""

import ctypes
import os
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from turnout import _binding
from turnout._binding import NativeUnavailableError
from turnout._torch_internals import is_observed

# Fastest first. "amx_model" runs the AMX code on a software model, for tests, and so only by name.
VARIANTS = (
    *("amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2"),
    *("neon_dotprod", "neon", "portable", "amx_model"),
)
ROUNDING_VARIANTS = ("amx", "amx_model", "avx512_bf16")  # they round the inputs of bfloat16 weights
VARIANT_VARIABLE = "TURNOUT_CPU_VARIANT"
# For each AMX variant, the one that checks it and is its fallback. Processors with AMX run the
# bfloat16 dot product of "avx512_bf16" no faster than two float32 multiply-adds.
_WITHOUT_TILES = {"amx": "avx512_vnni", "amx_model": "avx2"}
_PLAIN_TYPES = (Tensor, nn.Parameter, type(None))


@dataclass(frozen=True, eq=False)
class Library:
    variant: str
    functions: ctypes.CDLL
    parallel_for: int


def runnable_variants() -> list[str]:
    """List the variants that were built and that this processor can run, fastest first."""
    can_run = _open("portable").turnout_can_run
    return [variant for variant in VARIANTS if _path(variant) and can_run(variant.encode())]


@cache
def load_library() -> Library:
    """Load the fastest variant, or the one that the environment names."""
    runnable = runnable_variants()
    variant = os.environ.get(VARIANT_VARIABLE) or runnable[0]
    if variant not in runnable:
        raise ValueError(f"{VARIANT_VARIABLE} is {variant!r}, but this machine runs: {', '.join(runnable)}")
    if (fallback := _WITHOUT_TILES.get(variant)) and _tiny_gemms(variant) != _tiny_gemms(fallback):
        message = f"AMX tiles gave a wrong result in a test, so Turnout is using its slower {fallback} kernel"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        variant = fallback
    return Library(variant, _open(variant), _binding.torch_parallel_for())


def _tiny_gemms(variant: str) -> bytes:
    """Self-test a variant: run NT, NN and TN bfloat16 GEMMs on small integers, whose sums are exact.

    It uses NumPy, because the first call may come while torch is tracing.
    """
    size, functions = 40, _open(variant)  # a whole block of tiles, and a ragged one
    integers = np.random.default_rng(0).integers(-2, 3, (2, size, size)).astype(np.float32)
    x, weights = (integers.view(np.uint32) >> 16).astype(np.uint16)
    results = np.zeros((3, size, size), np.uint16)

    def call(transposed: bool) -> bytes:
        sizes = (size, 1, size, size, _binding.DTYPE_CODES[torch.bfloat16], transposed, 1)
        matrix = _binding.UNQUANTISED_WEIGHTS.pack(weights.ctypes.data, 0, size)
        return _binding.LINEAR.pack(*sizes, _binding.torch_parallel_for(), x.ctypes.data, 0, matrix, 0)

    _binding.check_status(
        functions.turnout_linear(call(False), results[0].ctypes.data)
        or functions.turnout_linear(call(True), results[1].ctypes.data)
        or functions.turnout_linear_gradient(call(False), weights.ctypes.data, results[2].ctypes.data)
    )
    return results.tobytes()


@torch.compiler.assume_constant_result  # the compiler must not trace into ctypes or the caches
def missing_kernel() -> str | None:
    """Why the compiled kernel cannot be used on this machine, or None if it can."""
    return _missing_kernel()


@cache
def _missing_kernel() -> str | None:
    try:
        load_library()
    except NativeUnavailableError as error:
        return str(error)
    return None


def can_bypass_torch(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the kernel may skip torch's dispatcher: no tracer or tensor subclass has to see the call."""
    if is_observed():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator takes twice as long
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return True


def _path(variant: str) -> Path | None:
    # An editable install keeps the sources and the build in two folders of one package.
    candidates = (Path(folder, f"libturnout_{variant}.so") for folder in sys.modules["turnout"].__path__)
    return next((path for path in candidates if path.is_file()), None)


def _open(variant: str) -> ctypes.CDLL:
    if (path := _path(variant)) is None:
        raise NativeUnavailableError("the CPU kernel was not built; reinstall with a C++20 compiler on PATH")
    return _binding.bind(path)

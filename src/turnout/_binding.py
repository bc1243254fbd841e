"""The C interface of the CPU kernel (csrc/turnout.h), bound through ctypes.

A struct is packed into bytes. That is several times quicker than filling in a ctypes one, which shows
when a whole call takes microseconds.
"""

import ctypes
import sys
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from struct import Struct
from typing import Any

import torch

from turnout._torch_internals import EXTENSION_FILE

INTERFACE_VERSION = 8
BAD_EXPERT, _NO_MEMORY = 1, 3  # statuses
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

WEIGHTS = Struct("P 4q P 2q")
UNQUANTISED_WEIGHTS = Struct("P 2q 40x")  # the same struct, with zeros from `format` on
LOW_RANK = Struct("q d 2P 3q")
# A w_up or an adapter that is left out becomes zeros.
CALL = Struct(f"8q 4P {WEIGHTS.size * 2}s {WEIGHTS.size}s 3P {LOW_RANK.size}s {LOW_RANK.size}s")
GRADIENTS = Struct("10P")
LINEAR = Struct(f"7q 3P {WEIGHTS.size}s P")
ROUTING = Struct("4q 6P")
HEADS = Struct("P 3q")
SELF_ATTENTION = Struct(f"8q P d {HEADS.size}s {HEADS.size}s {HEADS.size}s 2P q")
HEAD_GRADIENTS = Struct(f"{HEADS.size}s {HEADS.size}s {HEADS.size}s P")
RMS_NORM = Struct("5q P d 5P")
ROTATION = Struct("7q P d 3P q P q")
CONVOLUTION = Struct("6q 6P")
ADAPTER = Struct("6q P d 3P")

_STRUCTS = [
    ("TurnoutWeights", WEIGHTS),
    ("TurnoutWeights", UNQUANTISED_WEIGHTS),
    ("TurnoutLowRank", LOW_RANK),
    ("TurnoutCall", CALL),
    ("TurnoutGradients", GRADIENTS),
    ("TurnoutLinear", LINEAR),
    ("TurnoutRouting", ROUTING),
    ("TurnoutSelfAttention", SELF_ATTENTION),
    ("TurnoutHeadGradients", HEAD_GRADIENTS),
    ("TurnoutRmsNorm", RMS_NORM),
    ("TurnoutRotation", ROTATION),
    ("TurnoutConvolution", CONVOLUTION),
    ("TurnoutAdapter", ADAPTER),
]
_ARGUMENTS = {  # a packed struct goes in as a string of bytes
    "turnout_forward": [c_char_p, c_void_p],
    "turnout_backward": [c_char_p, c_void_p, c_char_p],
    "turnout_linear": [c_char_p, c_void_p],
    "turnout_linear_float32": [c_char_p, c_void_p],
    "turnout_block": [c_char_p],
    "turnout_step": [c_char_p],
    "turnout_linear_gradient": [c_char_p, c_void_p, c_void_p],
    "turnout_dequantize": [c_char_p, c_int64, c_int64, c_void_p],
    "turnout_self_attention": [c_char_p, c_char_p, c_char_p],
    "turnout_rms_norm": [c_char_p],
    "turnout_rotate": [c_char_p],
    "turnout_convolve": [c_char_p],
    "turnout_adapter": [c_char_p, c_void_p, c_void_p],
    "turnout_adapter_gradients": [c_char_p, c_void_p, c_void_p, c_void_p, c_void_p],
    "turnout_choose": [c_char_p],
    "turnout_tally": [c_char_p, c_void_p],
    "turnout_size_of": [c_char_p],
    "turnout_format_number": [c_char_p],
    "turnout_can_run": [c_char_p],
}


class NativeUnavailableError(RuntimeError):
    """The compiled kernel cannot be used. The message says why."""


def bind(path: Path) -> ctypes.CDLL:
    """Load one variant of the kernel, and check that its interface is the one described here."""
    try:
        functions = ctypes.CDLL(str(path))
    except OSError as error:
        raise NativeUnavailableError(f"the CPU kernel does not load: {error}") from error
    if functions.turnout_interface_version() != INTERFACE_VERSION:
        raise NativeUnavailableError(f"{path} was built from another version of Turnout; reinstall")
    for name, arguments in _ARGUMENTS.items():
        getattr(functions, name).argtypes = arguments
    for name, layout in _STRUCTS:
        if (size := functions.turnout_size_of(name.encode())) != layout.size:
            raise NativeUnavailableError(
                f"{name} has {size} bytes in {path}, but {layout.size} in Turnout's Python; reinstall"
            )
    return functions


def torch_parallel_for() -> int:
    """The address of torch's parallel loop. The kernel borrows it, so that there is no second thread pool."""
    # Except on Windows, looking a name up in torch's extension also searches the libraries that it links.
    path = Path(torch.__file__).parent / "lib/torch_cpu.dll" if sys.platform == "win32" else EXTENSION_FILE
    return address_of(ctypes.CDLL(str(path)).torch_parallel_for)


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def check_status(status: int) -> None:
    """Raise MemoryError or RuntimeError if a C function returned a non-zero status code."""
    if status == _NO_MEMORY:
        raise MemoryError("the CPU kernel could not allocate its scratch memory")
    if status:
        raise RuntimeError(f"the CPU kernel failed with status {status}")

"""The inference fast path to the CPU kernel: csrc/shortcut.cpp checks the tensors instead of Python."""

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor, nn

from turnout._binding import INTERFACE_VERSION, address_of
from turnout._library import Library, load_library, missing_kernel
from turnout._torch_internals import any_autocast_enabled, is_observed
from turnout.formats.foreign import GateAndUp
from turnout.formats.quantized import QuantizedTensor
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.buffers import LARGEST_RECYCLED


class Shortcuts(NamedTuple):
    """C++ versions of `apply_experts` and `F.linear`, which take unchecked positional arguments.

    Each returns None for anything unusual or wrong, which the Python path then converts or reports.
    """

    experts: Callable[..., Tensor | None]
    linear: Callable[..., Tensor | None]


def usable_shortcuts() -> Shortcuts | None:
    """Return the fast paths, or None if they were not built or torch must see the call, as when tracing."""
    if is_observed() or any_autocast_enabled() or missing_kernel():
        return None
    return _bound_to(load_library())


@lru_cache(maxsize=1)
def _bound_to(library: Library) -> Shortcuts | None:
    try:
        module = import_module("turnout._shortcut")
    except ImportError:  # the build found no Python headers
        return None
    if module.INTERFACE_VERSION != INTERFACE_VERSION:
        return None
    kernel = library.functions
    entries = (kernel.turnout_forward, kernel.turnout_linear, kernel.turnout_format_number)
    functions = module.bind(
        (*map(address_of, entries), library.parallel_for),
        (Tensor, nn.Parameter, QuantizedTensor, GateAndUp),
        (torch.is_grad_enabled, torch.get_num_threads, torch.empty_like),
        ACTIVATIONS,
        LARGEST_RECYCLED,  # larger results come from the pool
        getattr(Tensor, "__dlpack_c_exchange_api__", None),
    )
    return Shortcuts(*functions) if functions else None

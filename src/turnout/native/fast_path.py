"""`FastPath`: keeps a module's description for the kernel up to date, and checks it once."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from turnout._library import load_library, missing_kernel
from turnout._torch_internals import any_autocast_enabled, has_global_hooks, in_autograd_function, is_observed
from turnout.native.describe import UnsupportedError, require
from turnout.native.guard import Guard, parts_of
from turnout.native.structs import SIZES

Description = TypeVar("Description")

ATTRIBUTE = "_turnout_fast_path"  # where a module keeps its own
KNOWN_CODE = ("torch.", "transformers.", "kernels.", "turnout.")  # `kernels` wraps attention layers


def is_plain_inference() -> bool:
    """Whether nothing needs to see the operations of a forward pass: no autograd, autocast or tracer."""
    if torch.is_grad_enabled() or is_observed():
        return False
    return not (any_autocast_enabled() or in_autograd_function() or has_global_hooks())


def is_plain_input(tensor: object, dimensions: int) -> bool:
    if type(tensor) is not Tensor or tensor.is_nested:
        return False
    return (
        tensor.is_cpu and tensor.layout == torch.strided and tensor.dim() == dimensions and tensor.numel() > 0
    )


class FastPath(ABC, Generic[Description]):
    """A native replacement for one module's forward pass.

    Attributes:
        obstacle: why there is no description, after `prepare` has returned None.
    """

    called_children: ClassVar[tuple[str, ...]] = ()  # those that still run as modules, whatever they are

    def __init__(self) -> None:
        self.obstacle = ""
        self._prepared: tuple[Guard, Description | None] | None = None
        self._mismatch: str | None = None  # what the check found, once it has run
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["FastPath[Any]"], tuple[()]]:
        return type(self), ()  # a copy of the module has its weights elsewhere

    @abstractmethod
    def describe(self, module: Any) -> Description:
        """Describe the module as it is now, or raise `UnsupportedError`."""

    @abstractmethod
    def check(self, module: Any, description: Description) -> None:
        """Compare the kernel with the module's own forward pass. Raise `UnsupportedError` if they differ."""

    def forget(self) -> None:
        """Let go of the module's tensors, which may be about to be replaced."""
        self._prepared = None

    def prepare(self, module: nn.Module) -> tuple[Guard, Description] | None:
        """Return the description of the module as it is now, or None if the kernel cannot run it."""
        with self._lock:
            if (prepared := self._prepared) is None or not prepared[0].holds(module):
                guard = Guard(module, parts_of(module, self.called_children))
                prepared = self._prepared = guard, self._described(module, guard)
        guard, description = prepared
        return None if description is None else (guard, description)

    def _described(self, module: nn.Module, guard: Guard) -> Description | None:
        try:
            require(not (missing := missing_kernel()), str(missing))
            size_of = load_library().functions.turnout_size_of
            fits = all(size_of(name.encode()) == size for name, size in SIZES.items())
            require(fits, "the CPU kernel was built from another version of Turnout; reinstall")
            _check_code([module, *guard.parts])
            description = self.describe(module)
            self._check_once(module, description)
        except UnsupportedError as error:
            self.obstacle = str(error)
            return None
        except AttributeError as error:
            self.obstacle = f"its parts are not those that the kernel knows: {error}"
            return None
        return description

    def _check_once(self, module: nn.Module, description: Description) -> None:
        if self._mismatch is None:
            try:
                with torch.no_grad():
                    self.check(module, description)
                self._mismatch = ""
            except UnsupportedError as error:
                self._mismatch = str(error)
                message = f"{type(module).__name__} runs on its own, slower code: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        require(not self._mismatch, self._mismatch)


def _check_code(modules: Iterable[nn.Module]) -> None:
    """Refuse classes whose `forward` comes from elsewhere: the kernel would skip what was added to it."""
    for kind in dict.fromkeys(map(type, modules)):
        forward = getattr(kind.forward, "replaces", kind).forward
        while forward is not None:
            # A wrapper may have copied the original's name and module, but not its globals.
            origin = getattr(forward, "__globals__", {}).get("__name__", "elsewhere")
            require(
                f"{origin}.".startswith(KNOWN_CODE), f"it holds a {kind.__name__} with code from {origin}"
            )
            forward = getattr(forward, "__wrapped__", None)

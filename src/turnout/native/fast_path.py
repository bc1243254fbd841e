"""`FastPath`: keeps a module's description for the kernel up to date, and checks it once."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from turnout._library import load_library, missing_kernel
from turnout._torch_internals import (
    any_autocast_enabled,
    has_global_hooks,
    in_autograd_function,
    is_observed,
    without_function_modes,
)
from turnout.native.describe import UnsupportedError, require
from turnout.native.guard import Guard, parts_of
from turnout.native.structs import SIZES

Description = TypeVar("Description")

ATTRIBUTE = "_turnout_fast_path"  # where a module keeps its own
# `kernels` wraps attention layers, and `contextlib` some methods of PEFT.
KNOWN_CODE = ("torch.", "transformers.", "peft.", "kernels.", "turnout.", "contextlib.")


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


def forget_descriptions(modules: Iterable[nn.Module]) -> None:
    """Make these modules' fast paths let go of their tensors, which may have been replaced."""
    for module in modules:
        if path := vars(module).get(ATTRIBUTE):
            path.forget()


@contextmanager
def unchanging(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Promise that the modules stay as they are in the block, so that their guards are asked only once."""
    paths = [path for module in modules if (path := vars(module).get(ATTRIBUTE))]
    for path in paths:
        path.guarded_in[threading.get_ident()] = None
    try:
        yield
    finally:
        for path in paths:
            path.guarded_in.pop(threading.get_ident(), None)


class FastPath(ABC, Generic[Description]):
    """A native replacement for one module's forward pass.

    Attributes:
        obstacle: why `prepare` has returned None, or `matches` False.
        guarded_in: for each thread within `unchanging`, the description that it has found up to date.
    """

    called_children: ClassVar[tuple[str, ...]] = ()  # those that still run as modules, whatever they are
    needs_plain_inference: ClassVar[bool] = True

    def __init__(self) -> None:
        self.obstacle = ""
        self._prepared: tuple[Guard, list[object], Description | None] | None = None
        self._mismatch: str | None = None  # what the check found, once it has run
        self._lock = threading.Lock()
        self.guarded_in: dict[int, object] = {}

    def __reduce__(self) -> tuple[type["FastPath[Any]"], tuple[()]]:
        return type(self), ()  # a copy of the module has its weights elsewhere

    @abstractmethod
    def describe(self, module: Any) -> Description:
        """Describe the module as it is now, or raise `UnsupportedError`."""

    @abstractmethod
    def check(self, module: Any, description: Description) -> None:
        """Compare the kernel with the module's own forward pass. Raise `UnsupportedError` if they differ."""

    def surroundings(self, module: Any) -> list[object]:
        """List the functions and values that the forward pass depends on, and that a `Guard` does not see."""
        return []

    def forget(self) -> None:
        self._prepared = None

    def prepare(self, module: nn.Module) -> tuple[Guard, Description] | None:
        """Return the description of the module as it is now, or None if the kernel cannot run it."""
        with self._lock:
            try:
                guard, description = self._up_to_date(module)
            except Exception as error:  # whatever the module has become, its own code can still run it
                self.obstacle = _reason(error)
                return None
        return None if description is None else (guard, description)

    def _up_to_date(self, module: nn.Module) -> tuple[Guard, Description | None]:
        prepared, thread = self._prepared, threading.get_ident()
        if prepared and self.guarded_in.get(thread) is prepared:
            return prepared[0], prepared[2]
        surroundings = self.surroundings(module)
        if prepared and prepared[1] == surroundings and prepared[0].holds(module):
            if thread in self.guarded_in:
                self.guarded_in[thread] = prepared
            return prepared[0], prepared[2]
        guard = Guard(module, parts_of(module, self.called_children))
        self._prepared = guard, surroundings, None  # a refusal lasts until the next change
        _check_kernel()
        _check_code(guard, surroundings)
        self._prepared = guard, surroundings, (description := self.describe(module))
        return guard, description

    def matches(self, module: nn.Module, description: Description) -> bool:
        """Whether the kernel has passed `check`, which the first call runs.

        Rule out hooks first. The check does without them, and so would read all of an offloaded model.
        """
        with self._lock:
            if self._mismatch is None:
                try:
                    with torch.no_grad(), without_function_modes():
                        self.check(module, description)
                    self._mismatch = ""
                except Exception as error:
                    self._mismatch = _reason(error)
                    message = f"{type(module).__name__} runs on its own, slower code: {self._mismatch}"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
        self.obstacle = self._mismatch
        return not self._mismatch


def _reason(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"its parts are not those that the kernel knows ({type(error).__name__}: {error})"


def _check_kernel() -> None:
    require(not (missing := missing_kernel()), str(missing))
    size_of = load_library().functions.turnout_size_of
    fits = all(size_of(name.encode()) == size for name, size in SIZES.items())
    require(fits, "the CPU kernel was built from another version of Turnout; reinstall")


def _check_code(guard: Guard, surroundings: list[object]) -> None:
    """Refuse code that comes from elsewhere: the kernel would skip it."""
    require(not guard.shadowed, f"{' and '.join(dict.fromkeys(guard.shadowed))} has been replaced")
    for kind in guard.classes:
        for name, member in vars(kind).items():
            if callable(member) and not (isinstance(member, type) or name.startswith("__")):
                _check_origin(member, f"{kind.__name__}.{name}")
    for function in filter(callable, surroundings):
        _check_origin(function, getattr(function, "__name__", type(function).__name__))


def _check_origin(function: object, name: str) -> None:
    function = getattr(function, "__func__", function)
    while function is not None:
        # A wrapper may have copied the original's name and module, but not its globals.
        origin = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        require(f"{origin}.".startswith(KNOWN_CODE), f"it runs {name} with code from {origin}")
        function = getattr(function, "__wrapped__", None)

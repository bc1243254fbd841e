"""Checks the shape annotations of Turnout's functions while the tests run.

jaxtyping's own hook checks arguments before a call, and so would answer in the place of Turnout's messages
for bad input. This checks once a call has succeeded, and leaves compiled code alone.
"""

import inspect
import pkgutil
import sys
from functools import wraps
from importlib import import_module
from types import UnionType
from typing import Union, get_args, get_origin

import torch
from jaxtyping import AbstractArray, jaxtyped

import turnout
from turnout._torch_internals import is_observed
from turnout.native import fast_path


def shaped(annotation):
    """The array types that an annotation allows."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return tuple(kind for kind in options if isinstance(kind, type) and issubclass(kind, AbstractArray))


def check(function, kinds, values):
    with jaxtyped("context"):
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and kinds.get(name) and not isinstance(value, kinds[name]):
                shapes = {key: (one.dtype, *one.shape) for key, one in values.items() if torch.is_tensor(one)}
                raise AssertionError(
                    f"{function.__qualname__}: {name} is no {kinds[name][0].__name__} in {shapes}"
                )


def checked(function):
    kinds = {name: shaped(annotation) for name, annotation in function.__annotations__.items()}
    if not any(kinds.values()):
        return function
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        if not is_observed():
            check(function, kinds, {**dict(zip(names, args, strict=False)), **kwargs, "return": result})
        return result

    return call


def install():
    """Replace each annotated function and method, wherever a module of Turnout's holds it."""
    for found in pkgutil.walk_packages(turnout.__path__, "turnout."):
        if not found.name.startswith(("turnout.__main__", "turnout.lib", "turnout.kernels.gpu")):
            import_module(found.name)
    fast_path.KNOWN_CODE += (f"{__name__}.",)  # or no checked module would take the native step
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "turnout"]
    is_ours = lambda thing: getattr(thing, "__module__", "").startswith("turnout")  # noqa: E731
    classes = {
        kind
        for module in modules
        for kind in vars(module).values()
        if inspect.isclass(kind) and is_ours(kind)
    }
    replacements = {}
    for holder in (*modules, *classes):
        for name, function in list(vars(holder).items()):
            # A dataclass checks nothing, and tests of bad input build wrong ones.
            if name == "__init__" or not (inspect.isfunction(function) and is_ours(function)):
                continue
            if (replacement := replacements.setdefault(function, checked(function))) is not function:
                setattr(holder, name, replacement)

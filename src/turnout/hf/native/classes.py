"""Putting a fast path in front of a transformers module's `forward`, by giving it a subclass.

A `forward` set on the instance would stay bound to the original in the copies that DataParallel makes.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

from turnout._torch_internals import CONVERTING_METHOD, rebind_hooked_forward
from turnout.hf.lora import use_low_rank_gemms
from turnout.native.fast_path import ATTRIBUTE, FastPath, forget_descriptions, is_plain_inference


def intercept(module: nn.Module, path: FastPath[Any]) -> None:
    """Make the module try `path.forward(module, args, kwargs)` first. That returns None to decline."""
    vars(module).setdefault(ATTRIBUTE, path)
    stock: Any = stock_class(module)  # mypy takes a module's class for unhashable
    module.__class__ = _subclass_of(stock)
    rebind_hooked_forward(module)


def stock_class(module: nn.Module) -> type[nn.Module]:
    kind = type(module)
    return kind.__bases__[0] if hasattr(vars(kind).get("forward"), "replaces") else kind


def _new(stock: Any) -> nn.Module:
    return object.__new__(_subclass_of(stock))


@cache
def _subclass_of(stock: type[nn.Module]) -> type[nn.Module]:
    @wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        path = vars(self).get(ATTRIBUTE)
        may_run = path and (is_plain_inference() or not path.needs_plain_inference)
        output = path.forward(self, args, kwargs) if path and may_run else None
        return stock.forward(self, *args, **kwargs) if output is None else output

    def convert(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forget_descriptions([self])
        return getattr(stock, CONVERTING_METHOD)(self, *args, **kwargs)

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        stock.__setattr__(self, name, value)
        if name == "experts" and isinstance(value, nn.Module):  # a trainer may add its adapters later
            use_low_rank_gemms(value)

    def reduce(self: nn.Module, protocol: int) -> tuple[Callable[..., nn.Module], tuple[Any, ...], Any]:
        return _new, (stock,), self.__getstate__()

    vars(forward)["replaces"] = stock
    methods: dict[str, Any] = {"forward": forward, CONVERTING_METHOD: convert, "__reduce_ex__": reduce}
    methods["__setattr__"] = set_attribute
    # transformers looks models up by the name and module of their class.
    return type(
        stock.__name__, (stock,), {"__module__": stock.__module__, "__doc__": stock.__doc__, **methods}
    )

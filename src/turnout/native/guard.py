"""`Guard`: notices when a module has changed, so that its description must be made again."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from turnout._torch_internals import FORWARD_HOOKS, MODULE_CONTENTS
from turnout.formats.quantized import PackedWeights

_LAYOUT = (Tensor.size, Tensor.stride, attrgetter("dtype"))


def parts_of(root: nn.Module, skipped: Collection[str] = ()) -> list[nn.Module]:
    """List the modules below `root`, without the children named in `skipped` and theirs."""
    children = (child for name, child in root.named_children() if name not in skipped)
    return list(dict.fromkeys(part for child in children for part in child.modules()))


class Guard:
    """A snapshot of the classes, attributes and tensors of a module and its parts.

    It is compared before every decoding step, so it is kept as flat lists, whose loops run in C. It has no
    reference to the root, which holds it: a cycle would keep a deleted model's weights in memory.

    Attributes:
        hooks: each part's live dictionaries of forward hooks. They come and go without changing it.
        attributes: each part's live `vars`.
        classes: those whose methods a forward pass may run.
        shadowed: the methods, apart from `forward`, that a module hides behind an attribute of its own.
    """

    def __init__(self, root: nn.Module, parts: list[nn.Module]) -> None:
        modules = [root, *parts]
        self.parts, self._kinds = parts, list(map(type, parts))
        self.hooks = [vars(part)[name] for part in parts for name in FORWARD_HOOKS]
        self.attributes = [vars(part) for part in parts]
        bases = {base for kind in self._kinds for base in kind.__mro__}
        bases |= {base for base in type(root).__mro__ if "forward" in vars(base)}
        self.classes = [base for base in bases - {nn.Module} if issubclass(base, nn.Module)]
        self._members = self._present_members()
        self.shadowed, self._attribute_counts = _shadowed(modules), self._present_counts(root)

        contents = [vars(module)[name] for module in modules for name in MODULE_CONTENTS]
        tensors = [value for held in contents for value in held.values() if isinstance(value, Tensor)]
        self._packed = [tensor for tensor in tensors if isinstance(tensor, PackedWeights)]
        self._packed_attributes = list(map(vars, self._packed))
        self._plain = list(filter(_is_plain, tensors))
        self._addressed = list(filter(_is_plain, _with_inner_tensors(tensors)))
        self._layouts = self._present_layouts()

        configs = (getattr(vars(module).get("config"), "__dict__", {}) for module in modules)
        self._sized = [*{id(config): config for config in configs if config}.values(), *contents]
        self._sizes = list(map(len, self._sized))
        entries = [(held, key) for held in self._sized for key in held]
        for held in self._packed_attributes:  # the others follow from these
            entries += [(held, key) for key in held if isinstance(held[key], Tensor) or key == "activations"]
        entries += [(held, key) for held in self.attributes for key in _settings(held)]
        self._holders, self._keys = [held for held, _ in entries], [key for _, key in entries]
        self._root_keys = list(_settings(vars(root)))
        self._values = list(self._present_values(root))
        # Such as an adapter's scale, which PEFT changes in place.
        self._mutable = [
            held[key]
            for held, key in entries
            if type(held[key]) in (list, dict) and key not in MODULE_CONTENTS
        ]
        self._copies = [value.copy() for value in self._mutable]

    def holds(self, root: nn.Module) -> bool:
        if (counts := self._present_counts(root)) != self._attribute_counts:  # as when a `watch` begins
            if _shadowed([root, *self.parts]) != self.shadowed:
                return False
            self._attribute_counts = counts
        return (
            all(map(is_, self._present_values(root), self._values))
            and self._mutable == self._copies
            and list(map(len, self._sized)) == self._sizes
            and list(map(type, self.parts)) == self._kinds
            and self._present_members() == self._members
            and all(map(is_, map(vars, self._packed), self._packed_attributes))  # `Module.to` swaps them
            and self._present_layouts() == self._layouts
        )

    def _present_counts(self, root: nn.Module) -> list[int]:
        return [len(vars(root)), *map(len, self.attributes)]

    def _present_members(self) -> list[Any]:
        return [member for kind in self.classes for member in vars(kind).values()]

    def _present_values(self, root: nn.Module) -> Iterator[Any]:
        return chain(map(vars(root).get, self._root_keys), map(dict.get, self._holders, self._keys))

    def _present_layouts(self) -> list[list[Any]]:
        return [
            list(map(Tensor.data_ptr, self._addressed)),
            *(list(map(read, self._plain)) for read in _LAYOUT),
        ]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _with_inner_tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, PackedWeights):
            yield from _with_inner_tensors(vars(value).values())
        elif isinstance(value, Tensor):
            yield value


def _shadowed(modules: Iterable[nn.Module]) -> list[str]:
    return [
        f"{type(module).__name__}.{key}"
        for module in modules
        for key, value in vars(module).items()
        if callable(value) and hasattr(type(module), key) and not hasattr(nn.Module, key)
    ]


def _settings(attributes: dict[str, Any]) -> Iterator[str]:
    """Name the attributes that may decide what a module computes. Overrides of `forward` come and go."""
    public = (key for key in attributes if (key[0] != "_" or "adapter" in key) and key != "forward")
    return chain(public, (key for key in MODULE_CONTENTS if attributes[key]))

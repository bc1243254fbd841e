"""`Guard`: notices when a module has changed, so that its description must be made again."""

from collections.abc import Collection, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from turnout._torch_internals import FORWARD_HOOKS, MODULE_CONTENTS
from turnout.formats.quantized import PackedWeights

_LAYOUT = (Tensor.data_ptr, Tensor.size, Tensor.stride, attrgetter("dtype"))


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
    """

    def __init__(self, root: nn.Module, parts: list[nn.Module]) -> None:
        self.parts = parts
        self.hooks = [vars(part)[name] for part in parts for name in FORWARD_HOOKS]
        self.attributes = [vars(part) for part in parts]
        modules = [root, *parts]
        self._kinds = list(map(type, parts))
        bases = {base for kind in {type(root), *self._kinds} for base in kind.__mro__}
        self._classes = [base for base in bases if issubclass(base, nn.Module)]
        self._forwards = [kind.forward for kind in self._classes]
        self._contents = [vars(module)[name] for module in modules for name in MODULE_CONTENTS]
        tensors = [value for held in self._contents for value in held.values() if isinstance(value, Tensor)]
        self._packed = [tensor for tensor in tensors if isinstance(tensor, PackedWeights)]
        self._packed_attributes = list(map(vars, self._packed))
        self._plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and not t.is_sparse]
        self._layouts = self._present_layouts()

        configs = {id(config): vars(config) for m in modules if (config := vars(m).get("config")) is not None}
        self._sized = [*configs.values(), *self._contents]
        self._sizes = list(map(len, self._sized))
        entries = [(held, key) for held in self._sized for key in held]
        for held in self._packed_attributes:  # the others follow from these
            entries += [(held, key) for key in held if isinstance(held[key], Tensor) or key == "activations"]
        entries += [(held, key) for held in self.attributes for key in _settings(held)]
        self._holders, self._keys = [held for held, _ in entries], [key for _, key in entries]
        self._root_keys = list(_settings(vars(root)))
        self._values = list(self._present_values(root))

    def holds(self, root: nn.Module) -> bool:
        return (
            all(map(is_, self._present_values(root), self._values))
            and list(map(len, self._sized)) == self._sizes
            and list(map(type, self.parts)) == self._kinds
            and [kind.forward for kind in self._classes] == self._forwards
            and all(map(is_, map(vars, self._packed), self._packed_attributes))  # `Module.to` swaps them
            and self._present_layouts() == self._layouts
        )

    def _present_values(self, root: nn.Module) -> Iterator[Any]:
        return chain(map(vars(root).get, self._root_keys), map(dict.get, self._holders, self._keys))

    def _present_layouts(self) -> list[list[Any]]:
        return [list(map(read, self._plain)) for read in _LAYOUT]


def _settings(attributes: dict[str, Any]) -> Iterator[str]:
    """Name the attributes that may decide what a module computes. Overrides of `forward` come and go."""
    public = (key for key in attributes if key[0] != "_" and key != "forward")
    return chain(public, (key for key in MODULE_CONTENTS if attributes[key]))

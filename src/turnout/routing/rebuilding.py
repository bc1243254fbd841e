"""Recovers the values that a router's constructor gives its tensors, which the meta device does not keep."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, Self

import torch
from torch import Tensor, nn

from turnout._torch_internals import tree_leaves, tree_map_only

_ATTRIBUTE = "_construction"


class Construction:
    """The arguments with which a module was built. None if they cannot be used again."""

    def __init__(self, arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None) -> None:
        # A second constructor would change, or initialise again, a module that it is given.
        is_shared = any(isinstance(leaf, nn.Module) for leaf in tree_leaves(arguments))
        self.arguments = None if is_shared else arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type["Construction"], tuple[()]]:
        return Construction, ()  # the arguments need not be picklable


def remembering(cls: type[nn.Module]) -> Callable[..., None]:
    """Wrap the constructor of `cls`, so that its instances keep their arguments."""
    constructor = cls.__init__

    @wraps(constructor)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if type(self) is cls:  # and not a subclass, which has more to do
            vars(self)[_ATTRIBUTE] = Construction((args, kwargs))

    return __init__


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Name the tensors that are a module's to reset: also those of children with no `reset_parameters`."""
    options = {"recurse": False, "remove_duplicate": False}
    tensors: dict[str, Tensor] = dict(module.named_parameters("", **options))
    tensors |= dict(module.named_buffers("", **options))
    for prefix, child in module.named_children():
        if not hasattr(child, "reset_parameters"):
            tensors |= {f"{prefix}.{name}": tensor for name, tensor in own_tensors(child).items()}
    return tensors


@torch.no_grad()
def restore(router: nn.Module, skipped: Collection[str]) -> list[str]:
    """Give a router's own tensors the values of its constructor, and name those for which that failed."""
    tensors = own_tensors(router)
    names = [name for name, tensor in tensors.items() if name not in skipped and not tensor.is_meta]
    if not names or _ATTRIBUTE not in vars(router):  # then the constructor is still running
        return []
    values = own_tensors(twin) if (twin := _built_again(router)) is not None else {}
    failed = []
    for name in names:
        tensor, value = tensors[name], values.get(name)
        if value is None or value.is_meta or value.shape != tensor.shape:
            failed.append(name)
        else:
            tensor.copy_(_laid_out_like(tensor, value))
    return failed


def restore_unsaved(router: nn.Module) -> None:
    """Give values to a router's meta tensors that no checkpoint holds: non-persistent buffers, attributes."""
    saved = router.state_dict().keys()
    places = [
        (path, name)
        for path, part in router.named_modules()
        for name, value in (*vars(part).items(), *part.named_buffers(recurse=False))
        if isinstance(value, Tensor) and value.is_meta and f"{path}.{name}".lstrip(".") not in saved
    ]
    if places and (twin := _built_again(router)) is not None:
        for path, name in places:
            setattr(router.get_submodule(path), name, getattr(twin.get_submodule(path), name))


def _built_again(module: nn.Module) -> nn.Module | None:
    """Run the module's constructor again on the CPU, and leave the random number generator where it was."""
    if (arguments := vars(module).get(_ATTRIBUTE, Construction()).arguments) is None:
        return None
    args, kwargs = tree_map_only((str, torch.device), lambda a: "cpu" if str(a) == "meta" else a, arguments)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return type(module)(*args, **kwargs)


def _laid_out_like(tensor: Any, value: Tensor) -> Tensor:
    if not hasattr(tensor, "device_mesh"):
        return value
    from torch.distributed.tensor import distribute_tensor  # it is slow to import

    return distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)

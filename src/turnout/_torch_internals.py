"""The private names of torch that Turnout uses, and one of accelerate. See tests/test_internals.py."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

any_autocast_enabled = torch._C._is_any_autocast_enabled
assert_on_device = torch._assert_async  # it does not wait for the device
forward_grad_enabled = torch._C._is_fwd_grad_enabled
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # as under `is_grads_batched`
next_node_number = torch._C._autograd._get_sequence_nr
foreach_norm, foreach_multiply_ = torch._foreach_norm, torch._foreach_mul_
without_function_modes = torch._C.DisableTorchFunction
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
make_wrapper_subclass = Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
CONVERTING_COPY = torch.ops.aten._to_copy.default  # what `Tensor.to` dispatches to
EXTENSION_FILE = torch._C.__file__

COMPILED_MODULE = "_orig_mod"  # the attribute in which torch.compile keeps the module that it wraps
WRAPPER_ATTRIBUTES = (COMPILED_MODULE, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")  # a module's dictionaries of these
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
CONVERTING_METHOD = "_apply"  # what `Module.to`, `float` and the like call on each module


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    return bool(nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks)


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has any forward or backward hook of its own."""
    return any(vars(module)[name] for name in (*FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks"))


def is_observed() -> bool:
    """Whether a compiler, a tracer, a dispatch mode or a transform has to see each torch operation."""
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    return bool(is_traced or torch._C._len_torch_dispatch_stack() or is_transformed())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether this runs inside an `autograd.Function`, such as a reentrant checkpoint's first pass."""
    return not (forward_grad_enabled() or torch.is_inference_mode_enabled())


def in_checkpoint() -> bool:
    """Whether this runs inside a non-reentrant activation checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def running_node_number() -> int | None:
    """Return the sequence number of the autograd node that is running, or None outside backward."""
    node = torch._C._current_autograd_node() if in_backward() else None
    return None if node is None else node._sequence_nr()


def side_effects_in_checkpoints() -> AbstractContextManager[None]:
    """Let torch.compile accept a layer that publishes its routing from inside an activation checkpoint."""
    from torch._dynamo import config  # it takes a second to import

    return config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def count_flops(operation: Any, formula: Callable[..., int]) -> None:
    """Make `FlopCounterMode` count formula(*arguments) for a custom op.

    `register_flop_formula` would miss a counter that was made before Turnout's lazy import of its kernels.
    """
    from torch.utils.flop_counter import _FlopCounterMode

    def counted(mode: Any, overload: Any, *call: Any) -> Any:
        mode.counter.flop_registry.setdefault(overload.overloadpacket, lambda *args, **_: formula(*args))
        return mode.__torch_dispatch__(overload, *call)

    operation.register_torch_dispatch(_FlopCounterMode, counted)


def mutates(operation: Any) -> bool:
    return operation._schema.is_mutable


def onednn_has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Make DistributedDataParallel ignore these parameters, also if the model is compiled."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ())]
    ignored += [f"{prefix}{name}" for name in names for prefix in ("", f"{COMPILED_MODULE}.")]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def collective_device(group: dist.ProcessGroup | None) -> torch.device:
    """The device on which a process group exchanges Python objects."""
    return torch.device(dist.distributed_c10d._get_object_coll_device(group))


def rebind_hooked_forward(module: nn.Module) -> None:
    """After a change of class, make accelerate's hook call the new class's `forward`."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = type(module).forward.__get__(module)

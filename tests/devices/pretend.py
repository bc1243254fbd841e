"""A pretend CUDA or MPS device, which raises where torch would on the real one.

All values stay on the CPU, and each storage remembers the device that it stands for. `_Calls` makes torch's
Python functions take and report such devices. `_Operations` checks each operation, also in backward, and
passes the device on to its results. It cannot show a missing kernel, a device's rounding, or speed.
"""

from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from turnout.formats import quantized
from turnout.formats.quantized import PackedWeights
from turnout.saved import devices

aten = torch.ops.aten
CPU = torch.device("cpu")
MEMORY = 8 << 30  # of each GPU
# Marks what torch's C++ allocates on another tensor's device. It takes the first device that it meets.
UNPLACED = None

_PROPERTIES = SimpleNamespace(total_memory=MEMORY, memory_clock_rate=2_600_000, memory_bus_width=5120)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_COPYING = {aten.copy_, aten._foreach_copy_, aten.set_}
_ANSWERS = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cpu.__get__: lambda device: device.type == "cpu",
    Tensor.is_cuda.__get__: lambda device: device.type == "cuda",
    Tensor.is_mps.__get__: lambda device: device.type == "mps",
}


class DeviceError(RuntimeError):
    """What the real device would have refused."""


@contextmanager
def pretend(kind):
    """Give this thread two GPUs of the kind "cuda", or one of "mps". Yield the names of what ran on them."""
    machine = _Machine(kind)
    with pytest.MonkeyPatch.context() as patch:
        _patch_torch(patch, machine)
        _patch_libraries(patch, kind)
        with machine.calls, machine.operations:
            yield machine.ran


class _Machine:
    def __init__(self, kind):
        self.kind, self.calls, self.operations = kind, _Calls(self), _Operations(self)
        self.target = UNPLACED  # the device that the running Python function was asked to put its result on
        self.ran = set()

    def named(self, name):
        device = torch.device(self.kind, name) if isinstance(name, int) else torch.device(name)
        return torch.device(self.kind, device.index or 0) if device.type == self.kind else device

    @contextmanager
    def placing_on(self, target):
        before, self.target = self.target, target
        try:
            yield
        finally:
            self.target = before

    @contextmanager
    def in_python(self):
        """Go on pretending in Python code that torch calls back, for which it has turned the modes off."""
        calls = nullcontext() if self.calls in _get_current_function_mode_stack() else self.calls
        with calls, self.placing_on(UNPLACED):
            yield


def _device_of(tensor):
    if isinstance(tensor, PackedWeights):
        return _device_of(tensor.stored()[0])
    return tensor.device if tensor.is_meta else getattr(tensor.untyped_storage(), "stands_for", CPU)


def _place(tensor, device):
    if not (tensor.is_meta or isinstance(tensor, PackedWeights)):
        tensor.untyped_storage().stands_for = device


def _is_gpu(device):
    return device is not UNPLACED and device.type not in ("cpu", "meta")


def _tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class _Calls(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if answer := _ANSWERS.get(function):
            return answer(_device_of(args[0]) or CPU)
        if function in (Tensor.to, Tensor.type_as):
            return self._to(*args, **kwargs)
        if function in (Tensor.cpu, Tensor.cuda):
            return self._to(args[0], *args[1:] or [function.__name__], **kwargs)
        if function in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
            if _is_gpu(device := _device_of(args[0])):
                raise DeviceError(f"can't convert a {device} tensor to numpy")
            with torch._C._DisableTorchDispatch():
                return function(*args, **kwargs)
        if kwargs.get("device") is not None and function is not torch._C._nn._parse_to:
            return self._make_on(self.machine.named(kwargs["device"]), function, args, kwargs)
        if function is Tensor.new_tensor:
            return self._make_on(_device_of(args[0]), function, args, kwargs)
        result = function(*args, **kwargs)
        for tensor in _tensors_in([result]):
            if _device_of(tensor) is UNPLACED or function is Tensor.__deepcopy__:
                _place(tensor, next(map(_device_of, _tensors_in(args)), CPU))
        return result

    def _make_on(self, target, function, args, kwargs):
        if function is torch.as_tensor and isinstance(args[0], Tensor):
            return self._to(*args, **kwargs)
        with self.machine.placing_on(target):
            return function(*args, **kwargs | {"device": CPU if _is_gpu(target) else target})

    def _to(self, tensor, *args, device=None, dtype=None, **options):
        for argument in args:
            if isinstance(argument, Tensor):
                device, dtype = _device_of(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif not isinstance(argument, bool | None):
                device = argument
        source = _device_of(tensor)
        target = source if device is None else self.machine.named(device)
        if target == source:
            return tensor.to(dtype=dtype, **options)
        if tensor.is_meta or target.type == "meta":  # torch gives its own result, or its own error
            return tensor.to(target if target.type == "meta" else CPU, dtype, **options)
        return _Move.apply(tensor, self.machine, target, options | {"dtype": dtype})


class _Move(torch.autograd.Function):
    """Copies a tensor to another pretend device, and its gradient back."""

    @staticmethod
    def forward(ctx, tensor, machine, target, options):
        ctx.source = _device_of(tensor)
        with machine.placing_on(target):
            return tensor.to(**options | {"copy": True})

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.source), None, None, None


class _Operations(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, target = kwargs or {}, self.machine.target
        inputs = list(_tensors_in([*args, *kwargs.values()]))
        if operation.namespace == "turnout":  # these are Python code, which has to be checked too
            with self.machine.in_python(), self:
                return OPDEFS[operation.name()]._init_fn(*args, **kwargs)
        if packed := [tensor for tensor in inputs if isinstance(tensor, PackedWeights)]:
            return self._run_packed(packed[0], operation, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            if _is_over_lists(operation):
                return self._run_over_lists(operation, args, kwargs)
            device = target or _common_device(operation, inputs)
            result = operation(*args, **kwargs)
            self._deliver(operation, kwargs, result, device)
        return result

    def _run_packed(self, weights, operation, types, args, kwargs):
        """Hand an operation to the class of the quantised weights, which sees only pretend devices."""
        with self:
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result  # under `_Calls` it would start over for ever
            if operation is aten._to_copy.default:
                kwargs = kwargs | {"device": self.machine.target}
            with self.machine.in_python():
                return weights.__torch_dispatch__(operation, types, args, kwargs)

    def _run_over_lists(self, operation, args, kwargs):
        """Run an operation such as `_foreach_add`, whose lists must agree only position by position."""
        lists = [argument for argument in args if isinstance(argument, list) and argument]
        columns = [list(_tensors_in(column)) for column in zip(*lists, strict=True)]
        places = [_common_device(operation, column) for column in columns]
        results = operation(*args, **kwargs)
        for result, device in zip(results or (), places, strict=False):
            self._deliver(operation, kwargs, result, device)
        return results

    def _deliver(self, operation, kwargs, result, device):
        """Put an operation's results on their device, and check what that device does not take."""
        outputs = list(_tensors_in([result]))
        for tensor in outputs if operation.overloadpacket is not aten.set_ else ():
            _place(tensor, device)
        if not _is_gpu(device):
            return
        self.machine.ran.add(operation.name())
        if kwargs.get("generator") is not None:
            raise DeviceError(f"{operation} on {device} got a generator of the CPU")
        for dtype in (tensor.dtype for tensor in outputs) if device.type == "mps" else ():
            if dtype == torch.float64 or "float8" in str(dtype):
                raise DeviceError(f"{operation} made {dtype} on {device}, which does not have that dtype")


@cache
def _is_over_lists(operation):
    return operation.name().startswith(("aten::_foreach_", "aten::_fused_adam"))


def _common_device(operation, inputs):
    """Return the device on which an operation runs, or raise if its inputs do not agree on one."""
    places = [_device_of(tensor) for tensor in inputs]
    if operation.overloadpacket in _COPYING:
        return places[0] or places[-1]
    if not any(map(_is_gpu, places)):
        return CPU if any(places) else UNPLACED
    (device, *_), is_written = filter(_is_gpu, places), operation._schema.is_mutable
    for number, (tensor, place) in enumerate(zip(inputs, places, strict=True)):
        is_index = operation.overloadpacket in _INDEXING and number > 0 and not tensor.is_floating_point()
        is_scalar = tensor.dim() == 0 and not (is_written and number == 0)
        if place not in (device, UNPLACED) and not (place == CPU and (is_index or is_scalar)):
            raise DeviceError(f"{operation} expected all tensors on {device}, and found one on {place}")
    return device


def _patch_torch(patch, machine):
    """Replace the functions of torch that no mode sees."""
    kind, run_backward = machine.kind, torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        with machine.in_python():
            return run_backward(*args, **kwargs)

    def on_cpu(function):
        return lambda device_type="cpu": function("cpu" if device_type == kind else device_type)

    def start_autocast(self, device_type, *args, start=torch.autocast.__init__, **kwargs):
        start(self, "cpu" if device_type == kind else device_type, *args, **kwargs)

    patch.setattr(torch.autograd, "_engine_run_backward", backward)
    patch.setattr(torch.autocast, "__init__", start_autocast)
    patch.setattr(torch, "is_autocast_enabled", on_cpu(torch.is_autocast_enabled))
    patch.setattr(torch, "get_autocast_dtype", on_cpu(torch.get_autocast_dtype))
    patch.setattr(torch, "Event", lambda **_: SimpleNamespace(record=lambda: None, synchronize=lambda: None))
    # A checkpoint compares the devices of what it saves, and in the first pass no mode answers it.
    patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: (x.shape, x.dtype))
    patch.setattr(torch.accelerator, "synchronize", lambda device: None)
    patch.setattr(f"torch.{kind}.get_rng_state", lambda device: torch.get_rng_state())
    patch.setattr(f"torch.{kind}.set_rng_state", lambda state, device: torch.set_rng_state(state))
    patch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    patch.setattr(torch.cuda, "get_device_properties", lambda device: _PROPERTIES)


def _patch_libraries(patch, kind):
    def make_subclass(*args, device, make=quantized.make_wrapper_subclass, **kwargs):
        return make(*args, device=CPU if _is_gpu(device) else device, **kwargs)

    def kernelize(model, *args, device_map=None, **kwargs):
        if any(parameter.is_cuda for parameter in model.parameters()):
            raise DeviceError("transformers would swap in kernels from the Hub")

    def histc(values, *args, count=torch.histc, **kwargs):
        return count(values.float(), *args, **kwargs)  # only CUDA's takes integers

    names = [kind, *(f"{kind}:{index}" for index in range(2 if kind == "cuda" else 1)), "cpu"]
    patch.setattr(devices, "available_devices", lambda: names)
    patch.setattr(quantized, "make_wrapper_subclass", make_subclass)
    patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the modes belong to one thread
    patch.setattr("transformers.modeling_utils.kernelize", kernelize, raising=False)
    patch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *args: None)
    patch.setattr("accelerate.big_modeling.check_cuda_p2p_ib_support", lambda: True)
    patch.setattr(torch, "histc", histc)

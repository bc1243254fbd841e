"""Running a native call in the runner of tests/kernels, by sending it every array of the call."""

import ctypes
import struct
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from turnout.kernels import attention, convolution, dense_adapter, rms_norm
from turnout.native import calls, structs


def _as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _send(tensors, exchange, read, kind, call, described, unknown=()):
    """Each region is (address, bytes). Only those in `described` hold pointers."""
    storages = {(s.data_ptr(), s.nbytes()) for t in tensors if (s := t.untyped_storage()).nbytes()}
    regions = [*described, *storages, *unknown]
    images = [call, *(ctypes.string_at(*region) for region in regions)]
    pointers = [
        (image, 8 * place, 1 + target, word - start)
        for image in range(1 + len(described))
        for place, (word,) in enumerate(struct.iter_unpack("q", images[image]))
        for target, (start, size) in enumerate(regions)
        if start <= word < start + size
    ]
    status = exchange((5, kind, len(images)), (*map(_as_tensor, images), torch.tensor(pointers)))
    for number, image in enumerate(() if status else images):
        changed = read(len(image))
        if number > len(described) and changed != image:
            ctypes.memmove(regions[number - 1][0], changed, len(changed))
    return status


@contextmanager
def calls_sent(layer, exchange, read):
    """Send the layer's calls through exchange(numbers, tensors), and read(size) the arrays that come back."""

    def send(*arguments):
        return _send(layer.tensors, exchange, read, *arguments)

    def step(call):
        fields = structs.STEP.unpack(call)
        depth, (layers, states, norm) = fields[4], fields[9:12]
        sizes = (depth * ctypes.sizeof(structs.Layer), depth * (structs.CACHE.size + structs.ROUTES.size))
        described = [*zip((layers, states), sizes, strict=True), (norm, ctypes.sizeof(structs.Norm))]
        return send(True, call, [region for region in described if all(region)])

    def block(call):
        tokens, d_model, _, _, described, _, y, _ = structs.BLOCK.unpack(call)
        return send(
            False, call, [(described, ctypes.sizeof(structs.FeedForward))], [(y, 4 * tokens * d_model)]
        )

    library = SimpleNamespace(
        functions=SimpleNamespace(turnout_step=step, turnout_block=block), parallel_for=0
    )
    with patch.object(calls, "load_library", lambda: library):
        yield


@contextmanager
def training_calls_sent(exchange, read):
    """Send attention, norms, convolutions and dense adapters. A call's other arguments follow its struct."""
    tensors, data_ptr = [], torch.Tensor.data_ptr

    def noting(tensor):
        tensors.append(tensor)
        return data_ptr(tensor)

    def send(kind, *parts):
        call = b"".join(
            part if isinstance(part, bytes) else struct.pack("q", part) for part in parts if part is not None
        )
        status = _send(tensors, exchange, read, kind, call, [])
        tensors.clear()
        return status

    functions = SimpleNamespace(
        turnout_self_attention=lambda *parts: send(2 if parts[-1] is None else 3, *parts),
        turnout_adapter=partial(send, 4),
        turnout_adapter_gradients=partial(send, 5),
        turnout_rms_norm=partial(send, 6),
        turnout_rotate=partial(send, 7),
        turnout_convolve=partial(send, 8),
    )
    library = SimpleNamespace(functions=functions, parallel_for=0)
    with (
        patch.object(attention, "load_library", lambda: library),
        patch.object(dense_adapter, "load_library", lambda: library),
        patch.object(convolution, "load_library", lambda: library),
        patch.object(rms_norm, "load_library", lambda: library),
        patch.object(torch.Tensor, "data_ptr", noting),
    ):
        yield

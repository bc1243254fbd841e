"""Reading and writing a model's tensors as one safetensors file. Quantised ones are stored packed."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from turnout._files import open_tensors
from turnout.formats.quantized import QuantizedTensor
from turnout.model.tensors import put, saved_tensors
from turnout.saved.offloading import MappedFile, Offload, run_experts_on_cpu, stacked_names


def write_weights(path: Path, model: nn.Module) -> None:
    tensors = {names[0]: _stored(tensor).detach().contiguous() for names, tensor in saved_tensors(model)}
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from error


def header_bytes(model: nn.Module) -> int:
    """Return an upper bound on the safetensors header's bytes, which holds after pruning or quantisation."""
    tensors = saved_tensors(model)
    end = sum(tensor.nbytes for _, tensor in tensors)
    entries = {
        names[0]: {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end]}
        for names, tensor in tensors
    }
    return len(json.dumps(entries, separators=(",", ":"))) + 16  # its length, and padding


def read_weights(
    path: Path, meta_model: nn.Module, device: torch.device, offload: Offload | None, prefix: str = ""
) -> None:
    """Load a safetensors file into a meta-device model, in its dtypes. Uncast weights stay memory-mapped."""
    offloaded = set(stacked_names(meta_model)) if offload else set()
    mapped = MappedFile(path) if offload == "disk" else None
    with open_tensors(path) as file:
        shapes = {
            name.removeprefix(prefix): file.get_slice(name).get_shape()
            for name in file.offset_keys()
            if name.startswith(prefix)
        }
        _check_shapes(path, shapes, meta_model)
        for names, placeholder in saved_tensors(meta_model):
            key, is_offloaded = prefix + names[0], names[0] in offloaded
            tensor = mapped.tensor(key) if mapped and is_offloaded else file.get_tensor(key)
            if isinstance(placeholder, QuantizedTensor):
                tensor = placeholder.with_bytes(tensor)
            if not (mapped and is_offloaded):
                tensor = tensor.to("cpu" if is_offloaded else device, placeholder.dtype, copy=is_offloaded)
            put(meta_model, names, tensor)
    for name, buffer in meta_model.named_buffers(remove_duplicate=False):  # some are not saved
        put(meta_model, [name], buffer.to(device))
    if offload:
        run_experts_on_cpu(meta_model, dict.fromkeys(offloaded, mapped) if mapped else {})


def _check_shapes(path: Path, shapes: dict[str, list[int]], meta_model: nn.Module) -> None:
    wanted = {names[0]: list(_stored(tensor).shape) for names, tensor in saved_tensors(meta_model)}
    for name in sorted(wanted.keys() | (shapes.keys() - meta_model.state_dict().keys())):
        if (expected := wanted.get(name, "absent")) != (found := shapes.get(name, "absent")):
            mismatch = f"{name} is {expected} in the model, and {found} in the file"
            raise ValueError(f"{path} does not fit its model: {mismatch}")


def _stored(tensor: Tensor) -> Tensor:
    return tensor.packed if isinstance(tensor, QuantizedTensor) else tensor

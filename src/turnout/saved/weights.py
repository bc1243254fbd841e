"""A model's tensors in one safetensors file. Quantised ones are stored as their bytes."""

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
    """At least what the file takes beside its tensors, also once they have shrunk or been quantised."""
    tensors = saved_tensors(model)
    end = sum(tensor.nbytes for _, tensor in tensors)
    entries = {
        names[0]: {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end]}
        for names, tensor in tensors
    }
    return len(json.dumps(entries, separators=(",", ":"))) + 16  # its length, and padding


def read_weights(
    path: Path, skeleton: nn.Module, device: torch.device, offload: Offload | None, prefix: str = ""
) -> None:
    """Strictly, and into the skeleton's dtypes. A tensor that needs no conversion stays mapped."""
    left = set(stacked_names(skeleton)) if offload else set()
    mapped = MappedFile(path) if offload == "disk" else None
    with open_tensors(path) as file:
        shapes = {
            name.removeprefix(prefix): file.get_slice(name).get_shape()
            for name in file.offset_keys()
            if name.startswith(prefix)
        }
        _check_shapes(path, shapes, skeleton)
        for names, form in saved_tensors(skeleton):
            stays = names[0] in left
            tensor = (
                mapped.tensor(prefix + names[0]) if mapped and stays else file.get_tensor(prefix + names[0])
            )
            if isinstance(form, QuantizedTensor):
                tensor = form.with_bytes(tensor)
            if not (mapped and stays):
                tensor = tensor.to("cpu" if stays else device, form.dtype, copy=stays)
            put(skeleton, names, tensor)
    for name, buffer in skeleton.named_buffers(remove_duplicate=False):  # some are not saved
        put(skeleton, [name], buffer.to(device))
    if offload:
        run_experts_on_cpu(skeleton, dict.fromkeys(left, mapped) if mapped else {})


def _check_shapes(path: Path, shapes: dict[str, list[int]], skeleton: nn.Module) -> None:
    wanted = {names[0]: list(_stored(tensor).shape) for names, tensor in saved_tensors(skeleton)}
    for name in sorted(wanted.keys() | (shapes.keys() - skeleton.state_dict().keys())):
        if (ours := wanted.get(name, "absent")) != (theirs := shapes.get(name, "absent")):
            raise ValueError(
                f"{path} does not fit its model: {name} is {ours} in the model, and {theirs} in the file"
            )


def _stored(tensor: Tensor) -> Tensor:
    return tensor.packed if isinstance(tensor, QuantizedTensor) else tensor

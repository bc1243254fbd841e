"""Quantised safetensors checkpoints: reading MXFP4 and FP8 ones, and naming the formats that are refused."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout.formats.foreign import SplitMXFP4
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.hf.config_json import LANGUAGE_PARTS

FORMATS = {"mxfp4": "MXFP4", "fp8": "fp8"}  # Turnout's name for the weights of each quant_method
_KEYS = ("quantization_config", "compression_config")  # the second is that of early compressed-tensors
_USUAL_BLOCK = (128, 128)
# Some tools save gpt-oss with "_blocks" twice.
_GPT_OSS_CODES = re.compile(r"(?P<name>.*?)(_blocks)?_blocks")
# What an engine needs to quantise activations or the KV cache, which Turnout leaves exact.
_OTHER_SCALES = re.compile(r".*[._](activation_scale|input_scale)|.*attn\.(\w+\.)?(k|v|kv|q|prob)_scale")


def quantization_of(config: Any) -> dict[str, Any]:
    """Find the quantisation settings in a config, or in the contents of its file. Most have none."""
    found: Any = next((part[key] for part in _parts(config) for key in _KEYS if part.get(key)), {})
    settings = found.to_dict() if hasattr(found, "to_dict") else found
    return settings if isinstance(settings, dict) else {"quant_method": settings}


def remove_quantization(config: Any) -> None:
    for part in _parts(config):
        for key in _KEYS:
            part.pop(key, None)


def _parts(config: Any) -> list[dict[str, Any]]:
    whole = config if isinstance(config, dict) else vars(config)
    return [whole, *(part for key in LANGUAGE_PARTS if whole.get(key) for part in _parts(whole[key]))]


def method_of(config: Any) -> str | None:
    """Name what a model is quantised with, if anything."""
    if "group_size" in str(getattr(config, "quantization", "")):
        return "MLX"  # even where it says mxfp4, the layout is its own
    if not (settings := quantization_of(config)):
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else "an unknown method")
    method, variant = (
        str(getattr(method, "value", method)),
        settings.get("quant_algo", settings.get("format")),
    )
    return f"{method} ({variant})" if variant and method not in FORMATS else method


def readable_format(config: Any, name: str) -> str | None:
    """Name the format of a checkpoint's packed weights, if it has any. Raise if Turnout cannot read them."""
    # ModelOpt's early releases leave config.json as it was.
    method = method_of(config) or ("modelopt" if Path(name, "hf_quant_config.json").is_file() else None)
    if method and method not in FORMATS:
        raise refusal(name, method)
    return FORMATS[method] if method else None


def refusal(name: str, method: str) -> ValueError:
    return ValueError(
        f"{name} is quantised with {method}, which Turnout cannot read: use the unquantised model, or a "
        "GGUF, FP8 or MXFP4 version of it"
    )


def with_packed_weights(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Join each quantised tensor of a checkpoint with its scales, under its unquantised name. None is copied.

    The tensors decide what is quantised, since publishers spell `modules_to_not_convert` in many ways.
    """
    block_shape = settings.get("weight_block_size") or _USUAL_BLOCK
    if not isinstance(block_shape, list | tuple) or [type(n) is int and n > 0 for n in block_shape] != [1, 1]:
        raise ValueError(f"weight_block_size must be two positive integers, got {block_shape}")
    result = {name: tensor for name, tensor in tensors.items() if not _OTHER_SCALES.fullmatch(name)}
    pairs = {
        name: (tensor, _take_scales(name, result))
        for name, tensor in tensors.items()
        if _is_packed(name, tensor)
    }
    dtype = main_dtype({name: tensor for name, tensor in result.items() if name not in pairs})
    for name, (values, scales) in pairs.items():
        try:
            if match := _GPT_OSS_CODES.fullmatch(name):
                del result[name]
                result[match["name"]] = SplitMXFP4(values.flatten(-2), scales.view(torch.uint8), dtype, True)
            elif values.dtype == torch.int8:  # DeepSeek-V4's experts
                result[name] = SplitMXFP4(values.view(torch.uint8), scales.view(torch.uint8), dtype, False)
            else:
                result[name] = _fp8(values, scales, (block_shape[0], block_shape[1]), dtype)
        except ValueError as error:
            raise ValueError(f"cannot read {name}: {error}") from error
    return result


def main_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """Return the floating-point dtype that most values have."""
    sizes = Counter({torch.float32: 0})
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return sizes.most_common(1)[0][0]


def _is_packed(name: str, tensor: Tensor) -> bool:
    if tensor.dtype == torch.uint8:
        return name.endswith("_blocks")
    return tensor.itemsize == 1 and tensor.dtype not in (torch.bool, torch.float8_e8m0fnu)


def _take_scales(name: str, tensors: dict[str, Tensor]) -> Tensor:
    """Remove the scales of a quantised tensor from `tensors`, and return them."""
    module = name.removesuffix(".weight")
    spellings = [f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"]
    for key in (
        spellings := [f"{name.removesuffix('_blocks')}_scales"] if name.endswith("_blocks") else spellings
    ):
        if key in tensors:
            return tensors.pop(key)
    raise ValueError(f"{name} is quantised, but its scales, {spellings[0]}, are missing")


def _fp8(values: Tensor, scales: Tensor, block_shape: tuple[int, int], dtype: torch.dtype) -> PackedWeights:
    if values.dtype != torch.float8_e4m3fn or values.dim() < 2:
        raise ValueError(
            f"FP8 weights must be matrices of float8_e4m3fn, got {values.dtype} {list(values.shape)}"
        )
    *experts, rows, columns = values.shape
    if scales.numel() == math.prod(experts):  # one for the whole matrix
        scales, block_shape = scales.reshape(*experts, 1, 1), (rows, columns)
    elif scales.shape == (*experts, rows, 1):
        block_shape = (1, columns)
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    return QuantizedTensor(
        values.view(torch.uint8), "fp8", columns, dtype, block_shape=block_shape, scales=scales
    )

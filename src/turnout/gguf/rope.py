"""RoPE's base and scaling (linear or YaRN), between GGUF's metadata and transformers' `rope_parameters`."""

import math
import warnings
from typing import Any

from turnout.gguf.settings import Settings

_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


def read_rope(settings: Settings, context: int, *, truncates: bool = True) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base", 10000.0)}
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0)) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type")
    if kind != "yarn":
        settings.require("rope.scaling.attn_factor", 1.0)
        return rope if kind == "none" or factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    original = settings.size("rope.scaling.original_context_length", 0, least=0, most=2**32) or context
    rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    rope |= {name: settings.positive(f"rope.scaling.yarn_{name}", usual) for name, usual in _BETAS.items()}
    rope["truncate"] = settings.get("rope.scaling.yarn_truncate", bool, truncates)
    multiplier = settings.positive("rope.scaling.attn_factor", 1.0)
    magnitude = settings.positive("rope.scaling.yarn_attn_factor", multiplier * _magnitude(factor))
    return rope if magnitude == _magnitude(factor) else rope | {"attention_factor": magnitude}


def rope_metadata(rope: dict[str, Any]) -> dict[str, Any]:
    """Describe `rope_parameters`, or raise a ValueError with what GGUF cannot hold."""
    metadata: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if (kind := rope["rope_type"]) == "default":
        return metadata
    if kind not in ("linear", "yarn") or not rope.get("factor"):
        raise ValueError(f"its RoPE scaling is {kind}, and only linear and YaRN with a factor are written")
    scaling = {"type": kind, "factor": (factor := float(rope["factor"]))}
    if kind == "yarn":
        scaling["original_context_length"] = rope["original_max_position_embeddings"]
        scaling |= {f"yarn_{name}": float(rope[name]) for name in _BETAS if rope.get(name)}
        for name, usual in _BETAS.items():
            if (value := rope.get(name) or usual) != usual:
                flag = f"--yarn-{name.replace('_', '-')} {value}"
                warnings.warn(f"llama.cpp does not take YaRN's {name} from a file: pass {flag}", stacklevel=1)
        if rope.get("truncate") is not None:
            scaling["yarn_truncate"] = rope["truncate"]
        magnitude = rope.get("attention_factor")
        if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            magnitude = _magnitude(factor, rope["mscale"]) / _magnitude(factor, rope["mscale_all_dim"])
        if (
            magnitude is not None
        ):  # llama.cpp's converter writes the first key, and llama.cpp reads the second
            scaling |= {"yarn_attn_factor": float(magnitude), "attn_factor": magnitude / _magnitude(factor)}
    return metadata | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _magnitude(factor: float, weight: float = 1.0) -> float:
    """What YaRN multiplies the rotated queries and keys by."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))

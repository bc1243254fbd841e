"""Presets: the architectures of well-known models, scaled down to train on a laptop."""

from collections.abc import Callable
from typing import Any, cast

from turnout.model.config import DecoderConfig
from turnout.train.config import Overrides, merged, new_config

_SIZES = ("depth", "d_model", "d_head", "heads", "context")
_FAST_WIDTH = 128
_AUX_LOSS_FREE = {"coefficient": 0.0001, "scope": "sequence", "bias_update": "sign"}  # as in DeepSeek-V3


def _dense(size: DecoderConfig) -> Overrides:
    return {"model": {"dense_layers": size.depth}}


def _switch(size: DecoderConfig) -> Overrides:
    experts = {"d_hidden": 3 * size.d_model, "activation": "relu"}
    return {"model": {"router": "switch", "capacity_factor": 1.25, **experts}}


def _mixtral(size: DecoderConfig) -> Overrides:
    """Use Mixtral's published load-balancing coefficient, in transformers' convention."""
    return {"balance": {"convention": "transformers", "coefficient": 0.02}}


def _fine_experts(size: DecoderConfig, count: int) -> dict[str, Any]:
    return {"router": "sigmoid", "num_experts": count, "top_k": 4, "d_hidden": max(3 * size.d_model // 8, 1)}


def _deepseek_v3(size: DecoderConfig) -> Overrides:
    return {
        "model": {
            "mixers": ["latent"],
            "d_query_latent": max(size.d_model // 2, 1),
            "mtp_modules": min(1, size.context - 1),
            **_fine_experts(size, 32),
            "router_options": {"groups": 4, "top_groups": 2, "scale": 2.5},
            "shared_experts": 1,
            "dense_layers": min(1, size.depth - 1),
        },
        "balance": _AUX_LOSS_FREE,
    }


def _kimi_k3(size: DecoderConfig) -> Overrides:
    return {
        "model": {
            **_fine_experts(size, 64),
            "d_latent": max(size.d_model // 2, 1),
            "latent_norm": True,
            "activation": "capped_swiglu",
            "shared_experts": 2,
            "dense_layers": min(1, size.depth - 1),
        },
        "balance": {"coefficient": 0.0, "bias_update": "quantile"},
    }


def _motif_3(size: DecoderConfig) -> Overrides:
    changes = {
        "mixers": ["differential_latent"],
        "kv_heads": size.heads // 4 if size.heads % 4 == 0 else 1,
        "window": min(size.context // 4, 128) + 1,
        "global_every": 4,
        "streams": 4,
        "router_options": {},
        "activation": "polynorm",
    }
    return merged(_deepseek_v3(size), {"model": changes})


def _hybrid(size: DecoderConfig) -> Overrides:
    """Follow Nemotron: Mamba-2 with attention in every fourth layer, and LatentMoE with squared ReLU."""
    return {
        "model": {
            "mixers": ["mamba2"] * min(3, size.depth - 1) + ["attention"],
            **_fine_experts(size, 32),
            "d_hidden": max(3 * size.d_model // 4, 1),
            "d_latent": max(size.d_model // 2, 1),
            "activation": "relu2",
            "shared_experts": 1,
        },
        "balance": _AUX_LOSS_FREE,
    }


def _fast(size: DecoderConfig) -> Overrides:
    """Reach the lowest loss in a given time. In a minute or two, a shallow and wide model does best."""
    depth = size.depth if "depth" in size.model_fields_set else 3
    d_model = size.d_model if "d_model" in size.model_fields_set else max(size.d_model, _FAST_WIDTH)
    experts = {"num_experts": 16, "d_hidden": max(d_model // 2, 1)}
    return {
        "model": {"depth": depth, "d_model": d_model, "convolution": 4, "qk_norm": True, **experts},
        "training": {
            "optimizer": "muon",
            # Muon scales its update by the root of the width, so this keeps the update's spectral norm.
            "learning_rate": round(0.016 * (_FAST_WIDTH / d_model) ** 0.5, 5),
            "embedding_rate_scale": 10.0,
            "warmup_steps": 10,
            "decay_share": 0.95,
            "beta1": 0.8,
            "muon_momentum": 0.85,
            "muon_ns_steps": 4,
            "weight_decay": 0.1,
            "zero_init_outputs": True,
        },
    }


def _fast_dense(size: DecoderConfig) -> Overrides:
    fast = _fast(size)
    return merged(fast, {"model": {"dense_layers": fast["model"]["depth"]}})


PRESETS: dict[str, Callable[[DecoderConfig], Overrides]] = {
    "fast": _fast,
    "fast-dense": _fast_dense,
    "dense": _dense,
    "switch": _switch,
    "mixtral": _mixtral,
    "deepseek-v3": _deepseek_v3,
    "kimi-k3": _kimi_k3,
    "motif-3": _motif_3,
    "hybrid": _hybrid,
}
BALANCERS: dict[str, dict[str, Any]] = {
    "none": {"coefficient": 0.0, "bias_update": "none"},
    "loss": {"bias_update": "none"},
    "bias": {"coefficient": 0.0, "bias_update": "sign"},
    "quantile": {"coefficient": 0.0, "bias_update": "quantile"},
}


def with_presets(
    given: Overrides,
    *,
    preset: str | None = None,
    balancer: str | None = None,
    saved: Overrides | None = None,
) -> Overrides:
    """Merge the preset, `given` and the balancer; later ones win. Sizes come from `given`, else `saved`."""
    for option, name, known in (("preset", preset, PRESETS), ("balancer", balancer, BALANCERS)):
        if name is not None and name not in known:
            raise ValueError(f"unknown {option} {name!r}: choose from {', '.join(known)}")
    base: dict[str, dict[str, Any]] = {"model": {}}
    if preset is not None:
        model = merged(saved or {}, given)["model"]
        size = new_config({"model": {key: model[key] for key in _SIZES if key in model}}).model
        base |= {
            section: dict(values) for section, values in PRESETS[preset](cast(DecoderConfig, size)).items()
        }
    if saved:  # a resumed run keeps its own recipe, which flags or a file may have changed
        base.pop("training", None)
    if given.get("model", {}).get("router") not in (None, base["model"].get("router")):
        base["model"].pop("router_options", None)  # they belong to the preset's router
    if balancer is None:
        return merged(base, given)
    return merged(base | {"balance": {}}, given, {"balance": BALANCERS[balancer]})

"""The families that GGUF files may hold: one class each, for both reading and writing.

A class maps a transformers config to llama.cpp's metadata and back, and says how the tensors differ.
"""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from turnout.gguf.rope import read_rope, rope_metadata
from turnout.gguf.settings import Settings

Order = tuple[Tensor, int]  # for each of the file's rows (axis 0) or columns (1), the model's
_SOFTMAX, _SIGMOID = 1, 2
_MOST_LAYERS = 1024


class Family:
    """What all families share. Its subclasses are the table.

    Attributes:
        sizes: positive integers, by their key and their attribute of the config.
        fixed: settings that llama.cpp has no key for, with the one value that it implements.
        names: tensors of a layer that `gguf`'s map lacks or names otherwise.
        needs_head: whether llama.cpp wants an output head even if it is tied.
        has_mtp: whether llama.cpp's converter keeps multi-token prediction (MTP) layers.
        unadapted: the modules whose LoRA factors llama.cpp loads, and then silently does not apply.
    """

    title: ClassVar[str]
    model_type: ClassVar[str]
    architecture: ClassVar[str]
    sizes: ClassVar[Mapping[str, str]] = {"expert_count": "num_local_experts"}
    fixed: ClassVar[Mapping[str, Any]] = {}
    names: ClassVar[Mapping[str, str]] = {}
    width_key: ClassVar[str] = "feed_forward_length"  # of an expert
    needs_head: ClassVar[bool] = False
    has_mtp: ClassVar[bool] = False
    truncates_yarn: ClassVar[bool] = True
    unadapted: ClassVar[tuple[str, ...]] = ()

    _SIZES: ClassVar[Mapping[str, str]] = {
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "expert_used_count": "num_experts_per_tok",
    }

    def read(self, settings: Settings) -> dict[str, Any]:
        """Return the arguments of the transformers config."""
        config = {name: settings.size(key) for key, name in self._sizes().items()}
        blocks = settings.size("block_count", most=min(_MOST_LAYERS, len(settings.shapes)))
        heads, context = config["num_attention_heads"], settings.size("context_length", most=2**32)
        settings.size("expert_used_count", most=settings.size("expert_count"))
        if heads % (kv_heads := settings.size("attention.head_count_kv", heads)):
            raise settings.damaged("attention.head_count_kv")
        config |= {
            "num_hidden_layers": blocks - settings.size("nextn_predict_layers", 0, least=0, most=blocks - 1),
            "max_position_embeddings": context,
            "num_key_value_heads": kv_heads,
            "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": read_rope(settings, context, truncates=self.truncates_yarn),
            "tie_word_embeddings": "output.weight" not in settings.shapes,
            **self.fixed,
        }
        self.read_heads(settings, config)
        return config

    def read_heads(self, settings: Settings, config: dict[str, Any]) -> None:
        d_head = settings.size("attention.key_length", config["hidden_size"] // config["num_attention_heads"])
        settings.require("attention.value_length", d_head)
        config["head_dim"] = d_head
        self.read_rotary(settings, config)

    def read_rotary(self, settings: Settings, config: dict[str, Any]) -> None:
        if config["head_dim"] % 2:
            raise settings.damaged("attention.head_count")
        settings.require("rope.dimension_count", config["head_dim"])

    def write(self, config: Any) -> dict[str, Any]:
        """Return the metadata without its prefix, or raise a ValueError with what GGUF cannot hold."""
        for name, value in {"hidden_act": "silu", **self.fixed}.items():
            if (found := getattr(config, name)) != value:
                raise ValueError(f"its {name} is {found}, and llama.cpp runs {self.title} only with {value}")
        d_head = _d_head(config)
        return {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            **{key: getattr(config, name) for key, name in self._sizes().items()},
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "attention.key_length": d_head,
            "attention.value_length": d_head,
            "rope.dimension_count": int(d_head * config.rope_parameters.get("partial_rotary_factor", 1)),
            "vocab_size": config.vocab_size,
            **self.write_rope(config.rope_parameters),
        }

    def write_rope(self, rope: dict[str, Any]) -> dict[str, Any]:
        return rope_metadata(rope)

    def order(self, name: str, config: Any) -> Order | None:
        """Say how the file permutes a tensor. `name` is its name inside a layer."""
        return None

    def to_file(self, name: str, values: Tensor) -> Tensor:
        """Convert the values of a float32 tensor that is no weight matrix. `from_file` is the inverse."""
        return values

    def from_file(self, name: str, values: Tensor) -> Tensor:
        return values

    def _sizes(self) -> dict[str, str]:
        return {key: name for key, name in {**self._SIZES, **self.sizes}.items() if name}


def _d_head(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _swapped(*sizes: int) -> Tensor:
    """Index [outer, a, b, inner] as [outer, b, a, inner]."""
    return torch.arange(torch.Size(sizes).numel(), device="cpu").view(sizes).transpose(1, 2).flatten()


def _after(count: int, order: Tensor) -> Tensor:
    return torch.cat([torch.arange(count, device="cpu"), count + order])


class _PairedRotary(Family):
    """llama.cpp rotates neighbouring dimensions of a head, where transformers rotates its two halves."""

    def order(self, name: str, config: Any) -> Order | None:
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        count = heads.get(name.removeprefix("self_attn.").partition(".")[0])
        return (_swapped(count, 2, _d_head(config) // 2, 1), 0) if count else None


class Mixtral(_PairedRotary):
    title, model_type, architecture = "Mixtral", "mixtral", "llama"

    def write(self, config: Any) -> dict[str, Any]:
        if (window := config.sliding_window) and window < config.max_position_embeddings:
            raise ValueError(f"its sliding_window is {window}, and llama.cpp runs Mixtral without one")
        return super().write(config)


class GraniteMoE(_PairedRotary):
    title, model_type, architecture = "Granite MoE", "granitemoe", "granitemoe"
    names: ClassVar = {"block_sparse_moe.router.weight": "ffn_gate_inp.weight"}
    _SCALES: ClassVar = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }

    def read(self, settings: Settings) -> dict[str, Any]:
        config = super().read(settings) | {"attention_bias": settings.has_tensor("attn_q.bias")}
        for key, name in self._SCALES.items():  # 0 stands for none
            usual = config["head_dim"] ** -0.5 if key == "attention.scale" else 1.0
            config[name] = settings.get(key, float, 0) or usual
        return config

    def write(self, config: Any) -> dict[str, Any]:
        return super().write(config) | {key: float(getattr(config, n)) for key, n in self._SCALES.items()}


class OLMoE(Family):
    title, model_type, architecture = "OLMoE", "olmoe", "olmoe"
    sizes: ClassVar = {"expert_count": "num_experts"}
    fixed: ClassVar = {"norm_topk_prob": False, "clip_qkv": None, "attention_bias": False}
    needs_head = True


class Qwen3MoE(Family):
    title, model_type, architecture = "Qwen3-MoE", "qwen3_moe", "qwen3moe"
    width_key = "expert_feed_forward_length"
    sizes: ClassVar = {"expert_count": "num_experts", width_key: "moe_intermediate_size"}
    fixed: ClassVar = {
        "norm_topk_prob": True,
        "attention_bias": False,
        "use_sliding_window": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


class Qwen2MoE(Family):
    title, model_type, architecture = "Qwen2-MoE", "qwen2_moe", "qwen2moe"
    width_key, needs_head = "expert_feed_forward_length", True
    sizes: ClassVar = {"expert_count": "num_experts"}
    fixed: ClassVar = {
        "norm_topk_prob": False,
        "use_sliding_window": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }

    def read(self, settings: Settings) -> dict[str, Any]:
        config = super().read(settings)
        shared = config["intermediate_size"]  # early files have neither of these keys
        return config | {
            "moe_intermediate_size": settings.size(self.width_key, shared // config["num_experts_per_tok"]),
            "shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length", shared),
            "qkv_bias": settings.has_tensor("attn_q.bias") or settings.has_tensor("attn_qkv.bias"),
        }

    def write(self, config: Any) -> dict[str, Any]:
        return super().write(config) | {
            self.width_key: config.moe_intermediate_size,
            "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        }


class GptOss(Family):
    title, model_type, architecture = "gpt-oss", "gpt_oss", "gpt-oss"
    width_key, needs_head, truncates_yarn = "expert_feed_forward_length", True, False
    sizes: ClassVar = {
        "expert_count": "num_local_experts",
        width_key: "intermediate_size",
        "attention.sliding_window": "sliding_window",
    }
    fixed: ClassVar = {"attention_bias": True}
    names: ClassVar = {
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm.weight": "post_attention_norm.weight",
    }

    def read(self, settings: Settings) -> dict[str, Any]:
        config = super().read(settings)
        settings.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
        return config

    def write(self, config: Any) -> dict[str, Any]:
        if any((kind == "sliding_attention") == n % 2 for n, kind in enumerate(config.layer_types)):
            raise ValueError("llama.cpp gives gpt-oss a sliding window in every other layer, from the first")
        if (getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7)) != (1.702, 7):
            raise ValueError(
                "llama.cpp runs gpt-oss only with a swiglu_alpha of 1.702 and a swiglu_limit of 7"
            )
        return super().write(config)


class _SharedExperts(Family):
    """DeepSeek's MoE: dense first layers, shared experts, scaled gates, and groups of experts."""

    width_key = "expert_feed_forward_length"
    sizes: ClassVar = {
        "expert_count": "n_routed_experts",
        width_key: "moe_intermediate_size",
        "expert_shared_count": "n_shared_experts",
    }
    names: ClassVar = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
    gating: ClassVar[int] = _SIGMOID

    def read(self, settings: Settings) -> dict[str, Any]:
        config = super().read(settings)
        if settings.get("expert_gating_func", int, 0) not in (0, self.gating):
            raise settings.unsupported("expert_gating_func")
        experts, layers = config["n_routed_experts"], config["num_hidden_layers"]
        if experts % (groups := settings.size("expert_group_count", 1, least=0, most=experts // 2 or 1) or 1):
            raise settings.damaged("expert_group_count")
        return config | {
            "first_k_dense_replace": settings.size("leading_dense_block_count", 0, least=0, most=layers),
            "routed_scaling_factor": settings.get("expert_weights_scale", float, 0) or 1.0,
            "norm_topk_prob": settings.get("expert_weights_norm", bool, False),
            "n_group": groups,
            "topk_group": settings.size("expert_group_used_count", 1, least=0, most=groups) or 1,
        }

    def write(self, config: Any) -> dict[str, Any]:
        if not config.n_shared_experts:
            raise ValueError(f"llama.cpp runs {self.title} only with a shared expert")
        groups = self.groups(config)
        return super().write(config) | {
            "leading_dense_block_count": config.first_k_dense_replace,
            "expert_gating_func": self.gating,
            "expert_weights_scale": float(config.routed_scaling_factor),
            "expert_weights_norm": bool(config.norm_topk_prob),
            "expert_group_count": groups[0],
            "expert_group_used_count": groups[1],
        }

    def groups(self, config: Any) -> tuple[int, int]:
        # llama.cpp aborts if a token may use every group.
        return (config.n_group, config.topk_group) if config.topk_group < config.n_group else (1, 1)


class _PartlyRotary(Family):
    def read_rotary(self, settings: Settings, config: dict[str, Any]) -> None:
        d_head = config["head_dim"]
        if (d_rotary := settings.size("rope.dimension_count", d_head, most=d_head)) % 2:
            raise settings.damaged("rope.dimension_count")
        share = d_rotary / d_head
        share = share if int(d_head * share) == d_rotary else (d_rotary + 0.5) / d_head
        config["partial_rotary_factor"] = config["rope_parameters"]["partial_rotary_factor"] = share


class GLM4MoE(_SharedExperts, _PartlyRotary):
    title, model_type, architecture = "GLM-4.5", "glm4_moe", "glm4moe"
    names: ClassVar = {
        **_SharedExperts.names,
        "post_attention_layernorm.weight": "post_attention_norm.weight",
    }
    has_mtp = True

    def read(self, settings: Settings) -> dict[str, Any]:
        return super().read(settings) | {
            "attention_bias": settings.has_tensor("attn_q.bias") or settings.has_tensor("attn_qkv.bias"),
            "use_qk_norm": settings.has_tensor("attn_q_norm.weight"),
            "num_nextn_predict_layers": 0,
        }


class DeepSeekV3(_SharedExperts):
    title, model_type, architecture = "DeepSeek-V3", "deepseek_v3", "deepseek2"
    unadapted = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "lm_head")
    sizes: ClassVar = {**_SharedExperts.sizes, "attention.kv_lora_rank": "kv_lora_rank"}
    fixed: ClassVar = {"attention_bias": False}
    _LITE_DEPTHS = (26, 27)  # by which llama.cpp recognises a model whose queries have no latent

    def read(self, settings: Settings) -> dict[str, Any]:
        config: dict[str, Any] = super().read(settings) | {"num_nextn_predict_layers": 0}
        rope = config["rope_parameters"]
        weight = round(10 * settings.get("rope.scaling.yarn_log_multiplier", float, 0), 6)
        if rope["rope_type"] != "default":
            if rope["rope_type"] != "yarn" or not weight or "attention_factor" in rope:
                raise settings.unsupported("rope.scaling.type")
            rope |= {"mscale": weight, "mscale_all_dim": weight}
        return config

    def read_heads(self, settings: Settings, config: dict[str, Any]) -> None:
        # Files from before llama.cpp cached the latent have no keys that end in "_mla".
        d_key, d_value = (
            settings.size(f"attention.{kind}_length_mla", settings.size(f"attention.{kind}_length"))
            for kind in ("key", "value")
        )
        if (d_rotary := settings.size("rope.dimension_count", most=d_key - 1)) % 2:
            raise settings.damaged("rope.dimension_count")
        config |= {
            "num_key_value_heads": config["num_attention_heads"],
            "q_lora_rank": settings.size("attention.q_lora_rank", 0, least=0) or None,
            "qk_rope_head_dim": d_rotary,
            "qk_nope_head_dim": d_key - d_rotary,
            "v_head_dim": d_value,
        }

    def write(self, config: Any) -> dict[str, Any]:
        if config.q_lora_rank and config.num_hidden_layers in self._LITE_DEPTHS:
            raise ValueError(f"llama.cpp takes {config.num_hidden_layers} layers to mean no q_lora_rank")
        return super().write(config) | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim,
        }

    def write_rope(self, rope: dict[str, Any]) -> dict[str, Any]:
        if rope["rope_type"] == "default":
            return rope_metadata(rope)
        weight = rope.get("mscale_all_dim")
        if (
            rope["rope_type"] != "yarn"
            or not weight
            or rope.get("mscale") != weight
            or rope.get("attention_factor")
        ):
            raise ValueError("llama.cpp scales DeepSeek's RoPE only by YaRN, with mscale = mscale_all_dim")
        return rope_metadata(rope | {"mscale": None}) | {"rope.scaling.yarn_log_multiplier": 0.1 * weight}

    def order(self, name: str, config: Any) -> Order | None:
        if getattr(config, "rope_interleave", True):
            return None
        pairs = _swapped(1, 2, config.qk_rope_head_dim // 2, 1)
        if name in ("self_attn.q_proj.weight", "self_attn.q_b_proj.weight"):
            head = _after(config.qk_nope_head_dim, pairs)
            return torch.cat([head + n * len(head) for n in range(config.num_attention_heads)]), 0
        return (_after(config.kv_lora_rank, pairs), 0) if name.startswith("self_attn.kv_a_proj") else None


class DeepSeekV2(DeepSeekV3):
    title, model_type = "DeepSeek-V2", "deepseek_v2"
    fixed: ClassVar = {"attention_bias": False, "mlp_bias": False, "norm_topk_prob": False}
    gating = _SOFTMAX

    def read(self, settings: Settings) -> dict[str, Any]:
        settings.require("expert_weights_norm", False)
        config = super().read(settings)
        return config | {"topk_method": "group_limited_greedy" if config["n_group"] > 1 else "greedy"}

    def groups(self, config: Any) -> tuple[int, int]:
        if (groups := (1, 1) if config.topk_method == "greedy" else super().groups(config)) != (1, 1):
            warnings.warn(
                "llama.cpp ranks a group by its two best experts, and DeepSeek-V2 by its best: "
                "some tokens will get other experts there",
                stacklevel=1,
            )
        return groups


class Qwen35MoE(_PartlyRotary):
    title, model_type, architecture = "Qwen3.5", "qwen3_5_moe_text", "qwen35moe"
    width_key, has_mtp = "expert_feed_forward_length", True
    sizes: ClassVar = {
        "feed_forward_length": "",  # it has no dense FFN
        "expert_count": "num_experts",
        width_key: "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    fixed: ClassVar = {"attention_bias": False}
    names: ClassVar = {
        "linear_attn.dt_bias": "ssm_dt.bias",
        "fc.weight": "nextn.eh_proj.weight",
        "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
        "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
        "norm.weight": "nextn.shared_head_norm.weight",
    }
    _KINDS = ("full_attention", "linear_attention")

    def read(self, settings: Settings) -> dict[str, Any]:
        config = super().read(settings)
        layers, heads = config["num_hidden_layers"], config["linear_num_value_heads"]
        if heads % config["linear_num_key_heads"]:
            raise settings.damaged("ssm.group_count")
        settings.get("feed_forward_length", int, 0)
        settings.get("rope.dimension_sections", list, None)  # for text, all sections have the same position
        interval = settings.size("full_attention_interval", 4)
        recurrent = settings.get(
            "attention.recurrent_layers", list, [(n + 1) % interval for n in range(layers)]
        )
        if len(recurrent) < layers:
            raise settings.damaged("attention.recurrent_layers")
        return config | {
            "linear_value_head_dim": settings.size("ssm.inner_size", least=heads) // heads,
            "layer_types": [self._KINDS[bool(flag)] for flag in recurrent[:layers]],
        }

    def write(self, config: Any) -> dict[str, Any]:
        if config.linear_key_head_dim != config.linear_value_head_dim:
            raise ValueError("llama.cpp needs linear attention's keys and values to have one head size")
        recurrent = [kind == self._KINDS[1] for kind in config.layer_types]
        return super().write(config) | {
            "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
            "attention.recurrent_layers": recurrent,
            "full_attention_interval": [*recurrent, False].index(False) + 1,
            "rope.dimension_sections": [*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0][:4],
        }

    def order(self, name: str, config: Any) -> Order | None:
        """llama.cpp's value heads cycle through the key heads, and transformers' are grouped by them."""
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        if not name.startswith("linear_attn.") or (part := name.split(".")[1]) == "norm" or keys == values:
            return None
        is_per_head = part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")
        order = _swapped(1, keys, values // keys, 1 if is_per_head else config.linear_value_head_dim)
        if part in ("in_proj_qkv", "conv1d"):
            order = _after(2 * keys * config.linear_key_head_dim, order)
        return order, int(part == "out_proj")

    def to_file(self, name: str, values: Tensor) -> Tensor:
        return -values.exp() if name.endswith("A_log") else values + 1 if self._is_offset(name) else values

    def from_file(self, name: str, values: Tensor) -> Tensor:
        return (-values).log() if name.endswith("A_log") else values - 1 if self._is_offset(name) else values

    @staticmethod
    def _is_offset(name: str) -> bool:
        return "norm" in name and not name.startswith("linear_attn.")


_ALL = (GraniteMoE, Mixtral, Qwen2MoE, Qwen3MoE, OLMoE, GptOss, GLM4MoE, DeepSeekV2, DeepSeekV3, Qwen35MoE)
FAMILIES: dict[str, Family] = {family.model_type: family() for family in _ALL}
TITLES = ", ".join(family.title for family in _ALL)


def family_in(architecture: str, settings: Settings) -> Family | None:
    if architecture == DeepSeekV3.architecture:
        return FAMILIES["deepseek_v3" if settings.has_tensor("exp_probs_b.bias") else "deepseek_v2"]
    return next((family for family in FAMILIES.values() if family.architecture == architecture), None)

"""The table of the MoE blocks that the kernel can run, by the names of their classes in transformers.

A block is listed only once its code has been read: a check on random tokens could miss a rare branch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from turnout.native.describe import require

Routing = Callable[[Any, Any], dict[str, Any]]  # from (block, router) to the options of `describe.router`


def _softmax_of_chosen(block: Any, router: Any) -> dict[str, Any]:
    return {"renormalize": True}


def _softmax(block: Any, router: Any) -> dict[str, Any]:
    return {"renormalize": router.norm_topk_prob}


def _jamba(block: Any, router: Any) -> dict[str, Any]:
    return {"renormalize": False}


def _deepseek_v2(block: Any, router: Any) -> dict[str, Any]:
    options = {"renormalize": False, "scale": router.routed_scaling_factor}
    if router.topk_method == "greedy":
        return options
    require(router.topk_method == "group_limited_greedy", f"it routes by {router.topk_method}")
    return options | {"groups": (router.num_group, router.topk_group, 1)}


def _mistral4(block: Any, router: Any) -> dict[str, Any]:
    groups = (router.num_group, router.topk_group, 2)
    return {"renormalize": router.norm_topk_prob, "scale": router.routed_scaling_factor, "groups": groups}


def _ernie(block: Any, router: Any) -> dict[str, Any]:
    return {"renormalize": True, "selection_bias": router.moe_statics.e_score_correction_bias.squeeze(0)}


def _minimax_m2(block: Any, router: Any) -> dict[str, Any]:
    return {"sigmoid": True, "renormalize": True, "selection_bias": block.e_score_correction_bias}


def _hy_v3(block: Any, router: Any) -> dict[str, Any]:
    return _minimax_m2(block, router) | {"scale": router.router_scaling_factor}


def _lfm2(block: Any, router: Any) -> dict[str, Any]:
    options = {"sigmoid": True, "renormalize": router.norm_topk_prob, "scale": router.routed_scaling_factor}
    return options | {"selection_bias": block.expert_bias if block.use_expert_bias else None}


def _nemotron_h(block: Any, router: Any) -> dict[str, Any]:
    around = {type(block.fc1_latent_proj), type(block.fc2_latent_proj)}
    require(around == {nn.Identity}, "its experts work in a latent width")
    return _deepseek_v3(block, router)


def _deepseek_v3(block: Any, router: Any) -> dict[str, Any]:
    return {
        "sigmoid": True,
        "renormalize": router.norm_topk_prob,
        "scale": router.routed_scaling_factor,
        "selection_bias": router.e_score_correction_bias,
        "groups": (router.num_group, router.topk_group, 2),
    }


class BlockForm(NamedTuple):
    """How a block routes, and the names of its parts.

    Attributes:
        shared_gate: the linear layer whose sigmoid weighs the shared expert.
        clamps: whether the experts have gpt-oss's activation.
        returns_gates: whether the block returns (output, gates).
    """

    routing: Routing
    router: str = "gate"
    shared: str | None = None
    shared_gate: str | None = None
    clamps: bool = False
    returns_gates: bool = False


_SHARED = "shared_experts"
_GATED_SHARED: dict[str, Any] = {"shared": "shared_expert", "shared_gate": "shared_expert_gate"}
_CLASSES_OF = {
    BlockForm(_softmax_of_chosen): "MiniMaxSparseMoeBlock MixtralSparseMoeBlock Qwen3VLMoeTextSparseMoeBlock",
    BlockForm(_softmax_of_chosen, "router"): (
        "GraniteMoeHybridMoE GraniteMoeMoE GraniteMoeSharedMoE GraniteMoeSWAMoE"
    ),
    BlockForm(_softmax_of_chosen, "router", clamps=True, returns_gates=True): "GptOssMLP",
    BlockForm(_softmax_of_chosen, **_GATED_SHARED): "Qwen3_5MoeSparseMoeBlock",
    BlockForm(_softmax): (
        "FlexOlmoSparseMoeBlock MellumSparseMoeBlock OlmoeSparseMoeBlock Qwen3MoeSparseMoeBlock "
        "Qwen3OmniMoeThinkerTextSparseMoeBlock"
    ),
    BlockForm(_softmax, shared="shared_expert"): "LaraMiniSparseMoeBlock",
    BlockForm(_softmax, **_GATED_SHARED): (
        "Qwen2MoeSparseMoeBlock Qwen3NextSparseMoeBlock Qwen4ExpTextSparseMoeBlock Qwen4MoeTextSparseMoeBlock"
    ),
    BlockForm(_jamba, "router"): "JambaSparseMoeBlock",
    BlockForm(_deepseek_v2, shared=_SHARED): "DeepseekOcr2TextMoe DeepseekV2Moe UnlimitedOcrTextMoe",
    BlockForm(_mistral4, shared=_SHARED): "Mistral4MoE",
    BlockForm(_ernie, shared=_SHARED): "Ernie4_5_MoeSparseMoeBlock",
    BlockForm(_deepseek_v3): "MiMoV2FlashMoE",
    BlockForm(_deepseek_v3, shared=_SHARED): (
        "DeepseekV3MoE DeepseekV32MoE Dots1MoE Dots3NoteTextMoE ExaoneMoeSparseMoEBlock Glm4MoeLiteMoE "
        "Glm4MoeMoE Glm4vMoeTextMoE GlmMoeDsaMoE KimiLinearMoE MiniCPM5MoeMoE SolarOpenMoE"
    ),
    BlockForm(_nemotron_h, shared=_SHARED): "NemotronHMoE",
    BlockForm(_minimax_m2): "MiniMaxM2SparseMoeBlock",
    BlockForm(_hy_v3, shared=_SHARED): "HYV3MoE",
    BlockForm(_lfm2): "Lfm2MoeSparseMoeBlock",
}
FORMS = {name: form for form, names in _CLASSES_OF.items() for name in names.split()}

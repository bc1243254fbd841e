"""Finds the MoE blocks of transformers models, and refuses those whose routing cannot be read correctly."""

import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin, PreTrainedModel

from turnout.hf import packed
from turnout.hf.blocks import SPECIAL_BLOCKS, Block, Scoring
from turnout.hf.internals import is_expert_parallel
from turnout.hf.masks import FinishedRows, TransformersMaskHook
from turnout.hf.replay import follow
from turnout.layer.moe import MoE
from turnout.model.tensors import on_meta
from turnout.observe.layers import WatchedLayer

_SCORINGS = {
    "softmax": Scoring("softmax", partial(torch.softmax, dim=-1)),
    "sigmoid": Scoring("sigmoid", torch.sigmoid),
}
# The folders of transformers.models, by how their routers score. Any other router is run to find out.
_FAMILIES = {
    "softmax": """aria deepseek_ocr2 deepseek_v2 diffusion_gemma ernie4_5_moe ernie4_5_vl_moe flex_olmo gemma4
        gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe jamba
        lara_mini longcat_flash mellum minimax mistral4 mistral_large4 mixtral olmoe
        openai_privacy_filter phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe
        qwen3_vl_moe qwen4_exp qwen4_moe switch_transformers unlimited_ocr zaya""",
    "sigmoid": """afmoe axk1 axk2 bailing_hybrid beam deepseek_v3 deepseek_v32 dots1 dots3_note ergo
        exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa hy_v3 hy_v4 hy_v4_vl
        inkling kimi_linear kolibri1 kolibri1_1 laguna lfm2_moe mimo_v2_flash minicpm5_moe
        minimax_m2 minimax_m3_vl nemotron_h solar_open step3p7""",
}
_SCORING_OF = {family: name for name, families in _FAMILIES.items() for family in families.split()}
# What each other router calls. Two of one class may differ, by their configs.
_TRIED: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()
# Models with a vision tower that report a load-balancing loss, though they have no router_aux_loss_coef.
_REPORTING_WRAPPERS = ("Glm4vMoe", "MiniMaxM3Sparse", "Qwen3_5Moe", "Qwen3VLMoe", "Qwen4Exp", "Qwen4Moe")
_SWITCH_LOSS_WORKS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)  # 5.17's raises
_ROUTING_METHOD = re.compile("forward$|route")
_SELECTION_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")
_NAME_OF_A_MIXTURE = re.compile(r"(Experts|MoE|Moe|MoeBlock)$")


def find_layers(model: nn.Module) -> list[WatchedLayer]:
    modules = dict(model.named_modules())
    models = {name: module for name, module in modules.items() if isinstance(module, PreTrainedModel)}
    finished = FinishedRows([module for module in models.values() if isinstance(module, GenerationMixin)])
    callers = {model.get_decoder(): model for model in reversed(models.values()) if _is_seq2seq(model)}
    calls = {
        name: TransformersMaskHook(module, finished, callers.get(module)) for name, module in models.items()
    }
    layers = []
    for name, module in modules.items():
        if not _holds_experts(module):
            continue
        owners = [owner for owner in models if not owner or name.startswith(f"{owner}.")]
        # Remote code is a transformers model too. Anything else is the user's own business.
        if not owners and not type(module).__module__.startswith("transformers."):
            continue
        for owner in owners:
            check_not_quantized(models[owner].config)
        block = _block(module, models[owners[0]].config.model_type if owners else type(module).__name__)
        # The innermost model is the one that is called in every way of running the outer ones.
        call = calls[owners[-1]] if owners else None
        if call:
            call.taps.append(block.tap)
        layer = WatchedLayer(
            name,
            block.rule,
            block.num_experts,
            block.top_k,
            module,
            block.router,
            block.tap,
            partial(follow, block),
            read=block.read,
            hooks=(block, call, finished) if call else (block,),
            hooks_bring_mask=call is not None,
            # A choice that skips the experts is not meant to get an even share.
            bias_place=None if block.choices_from else block.bias,
        )
        layers.append(layer)
    return layers


def _is_seq2seq(model: Any) -> bool:
    return model.config.is_encoder_decoder and isinstance(model, GenerationMixin)


def check_not_quantized(config: Any) -> None:
    """Refuse a model that transformers has loaded quantised: its experts are modules that run another way."""
    if (method := packed.method_of(config)) in packed.FORMATS:
        raise ValueError(
            f"this {config.model_type} model is quantised with {method}, and transformers runs it in a way "
            "that Turnout cannot read: load it with turnout.load"
        )
    if method:
        raise packed.refusal(f"this {config.model_type} model", method)


def _holds_experts(module: nn.Module) -> bool:
    children = dict(module.named_children())
    if isinstance(module, MoE) or isinstance(children.get("experts"), MoE) or not children:
        return False
    if children.get("experts") is not None:
        return True
    # Families that name their parts otherwise. None of them can be read, but they must not pass for dense.
    has_router = any("router" in name for name in children)
    return has_router and bool(_NAME_OF_A_MIXTURE.search(type(module).__name__))


def _block(module: nn.Module, family: str) -> Block:
    def refusal(reason: str) -> ValueError:
        return ValueError(f"Turnout cannot read the routing of {family} models: {reason}")

    experts, router = dict(module.named_children()).get("experts"), _first([module], "router", "gate")
    if experts is None or not isinstance(router, nn.Module):
        raise refusal(f"{type(module).__name__} does not hold a router beside its experts")
    # Wrappers such as PEFT's stand in for the real modules, so look through all the parts.
    routers = list(router.modules())
    banks = [part for part in experts.modules() if not hasattr(part, "base_layer")]
    names = [type(part).__name__ for part in routers]
    prefixes = (prefix for prefix in SPECIAL_BLOCKS if any(name.startswith(prefix) for name in names))
    cls = SPECIAL_BLOCKS.get(next(prefixes, ""), Block)
    is_switch = cls is SPECIAL_BLOCKS["SwitchTransformers"]
    if not is_switch and _first(banks, "is_concatenated") is None:
        raise refusal(f"{type(experts).__name__} does not use transformers' experts interface")
    if any(map(is_expert_parallel, banks)):
        raise refusal("their experts are spread over ranks")

    num_experts = _first(routers, cls.choices_from) if cls.choices_from else _first(banks, "num_experts")
    holders = [*routers, module, _first(banks, "config")]
    top_k = 1 if is_switch else _first(holders, "top_k", "top_k_experts", "num_experts_per_tok")
    scoring = _scoring(routers, module)
    if not (isinstance(num_experts, int) and isinstance(top_k, int) and scoring):
        raise refusal(f"{type(router).__name__} does not say how it scores experts, or how many it takes")
    biases = ((part, name) for part in (*routers, module) for name in _SELECTION_BIASES)
    bias = next((place for place in biases if getattr(*place, None) is not None), None)
    return cls(module, router, experts, scoring, num_experts, top_k, bias)


def _first(holders: Iterable[object], *names: str) -> Any:
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if value is not None), None)


def _scoring(routers: list[nn.Module], block: nn.Module) -> Scoring | None:
    """Find how a router turns logits into scores: by its attributes, its family, or else by running it."""
    if function := _first(routers, "score_fn", "scoring_function"):
        name = type(function).__name__.removesuffix("Activation").lower()
        return _SCORINGS.get(name, Scoring(name, function))
    if name := _first(routers, "expert_selection_fn"):
        return _SCORINGS.get(name)
    for part in (*routers, block):
        # A subclass that routes in its own way must not pass for its parent.
        author = next(base for base in type(part).__mro__ if any(map(_ROUTING_METHOD.match, vars(base))))
        family = author.__module__.removeprefix("transformers.models.").partition(".")[0]
        if family in _SCORING_OF:
            return _SCORINGS[_SCORING_OF[family]]
        if family not in ("torch", "peft", "turnout") and (called := _scorings_called_by(part, routers[0])):
            return _SCORINGS[called[0]] if len(called) == 1 else None
    return None


def _scorings_called_by(part: nn.Module, router: nn.Module) -> list[str]:
    """List the scoring functions (e.g. softmax) that a router or block calls when run on the meta device."""
    if part in _TRIED:
        return _TRIED[part]
    called = set()

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.add(function.__name__)
            return function(*args, **kwargs or {})

    with suppress(Exception):
        copy, weight = on_meta(part), next(weight for weight in router.parameters() if weight.dim() == 2)
        with Recorder():
            type(copy).forward(copy, weight.new_empty(1, 1, weight.shape[1], device="meta"))
    return _TRIED.setdefault(part, [name for name in _SCORINGS if name in called])


def reports_balancing_loss(model: Any) -> bool:
    """Whether `output_router_logits=True` gives a load-balancing loss. Some other models fail on it."""
    if model.config.is_encoder_decoder and not _SWITCH_LOSS_WORKS:
        return False
    if model.is_remote_code() and "output_router_logits" in inspect.signature(model.forward).parameters:
        return True
    wrappers = [f"{name}ForConditionalGeneration" for name in _REPORTING_WRAPPERS]
    return hasattr(model, "router_aux_loss_coef") or type(model).__name__ in wrappers

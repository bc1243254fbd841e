"""Running Turnout and transformers language models, and `LanguageModel` for Turnout's own decoder."""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import islice
from typing import TypeVar

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from turnout._sizes import CacheGrowth
from turnout.kernels.backend import BACKENDS
from turnout.kernels.backends import check_backend_name
from turnout.layer.experts import ExpertBank
from turnout.layer.linears import speed_up_linears
from turnout.model.block import Block
from turnout.model.decoder import Decoder
from turnout.model.generate import Sampler, TokenChooser
from turnout.model.interface import AttentionShape, LanguageModel, Sampling, Session
from turnout.model.mixer import NoMixer
from turnout.native.fast_path import forget_descriptions
from turnout.observe.layers import unwrapped

Model = TypeVar("Model", bound=nn.Module)


def language_model(model: nn.Module) -> LanguageModel:
    """Wrap a Turnout, transformers or other model in its `LanguageModel`. Only this checks which it is."""
    if isinstance(module := unwrapped(model), Decoder):
        return DecoderModel(model)
    if hasattr(getattr(module, "config", None), "model_type"):
        return import_module("turnout.hf.model").TransformersModel(model)
    return LanguageModel(model)


def use_kernels(model: Model) -> Model:
    """Run the model's experts and linear layers on Turnout's kernels, which read any shape and format."""
    for bank in filter(_is_transformers_bank, model.modules()):
        import_module("turnout.hf.internals").use_turnout_experts(bank)
    if any(hasattr(module, "lora_A") for module in model.modules()):
        import_module("turnout.hf.lora").use_low_rank_gemms(model)
    forget_descriptions(model.modules())  # they would keep weights that surgery has replaced
    return speed_up_linears(model)


def use_backend(model: nn.Module, name: str, device: torch.device) -> None:
    """Run all the model's experts on the named back end, or raise if it cannot run them on `device`."""
    if name == "auto":
        return
    check_backend_name(name)
    if obstacle := BACKENDS[name].obstacle(torch.empty(0, device=device)):
        raise ValueError(f"the {name} back end cannot run: {obstacle}")
    if not (banks := _banks(model)):
        raise ValueError(f"this model has no experts that the {name} back end can run: leave --backend out")
    for bank in banks:
        if isinstance(bank, ExpertBank):
            bank.backend = name
        else:
            import_module("turnout.hf.internals").use_turnout_experts(bank, name)


def backend_of(model: nn.Module) -> str | None:
    """Name the back end that the model's experts ask for, or return None if Turnout does not run them."""
    if not (banks := _banks(model)):
        return None
    if isinstance(banks[0], ExpertBank):
        return banks[0].backend
    return import_module("turnout.hf.internals").backend_named_by(banks[0])


def _banks(model: nn.Module) -> list[nn.Module]:
    return [bank for bank in model.modules() if isinstance(bank, ExpertBank) or _is_transformers_bank(bank)]


def _is_transformers_bank(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated")


def device_of(model: nn.Module) -> torch.device:
    return language_model(model).device


def logits_of(
    model: nn.Module,
    tokens: Int64[Tensor, "batch length"],
    mask: Bool[Tensor, "batch length"] | None = None,
    *,
    with_mtp: bool = False,
) -> list[Float[Tensor, "batch length vocabulary"]]:
    return language_model(model).logits(tokens, mask, with_mtp)


@torch.no_grad()
def logit_error(model: nn.Module, reference: nn.Module, tokens: Int64[Tensor, "batch length"]) -> float:
    """Measure the error of a model's logits, relative to the norm of the reference's."""
    actual = logits_of(model, tokens.to(device_of(model)))[0].float().cpu()
    expected = logits_of(reference, tokens.to(device_of(reference)))[0].float().cpu()
    return float((actual - expected).norm() / expected.norm())


@torch.no_grad()
def generate(
    model: nn.Module, prompts: Int64[Tensor, "batch length"], count: int, chooser: TokenChooser
) -> Int64[Tensor, "batch added"]:
    """Generate up to `count` more tokens in each row."""
    language_model(model).generate(prompts.to(device := device_of(model)), count, chooser)
    return torch.cat([prompts[:, :0].cpu(), *chooser.columns], 1).to(device)


class DecoderModel(LanguageModel):
    @property
    def embedding(self) -> nn.Embedding:
        return self.module.embedding

    @property
    def mtp_modules(self) -> nn.ModuleList:
        return self.module.mtp

    @property
    def trained_context(self) -> int:
        return self.module.config.context

    def config_json(self) -> str:
        return self.module.config.model_dump_json()

    def logits(self, tokens: Tensor, mask: Tensor | None, with_mtp: bool) -> list[Tensor]:
        return self.wrapped(tokens, mask, with_mtp=True) if with_mtp else [self.wrapped(tokens, mask)]

    def generate(self, prompts: Tensor, count: int, chooser: TokenChooser) -> None:
        cache, unread = self.module.new_cache(prompts.shape[1] + count), prompts
        while len(chooser.columns) < count and not chooser.has_stopped:
            last = self.module.hidden_states(unread, None, cache)[:, -1]
            unread = chooser(self.module.head(self.module.norm(last)))

    def session(self, sampling: Sampling) -> Session:
        self.drop_nothing()  # under a capacity limit, a short prompt would have many tokens dropped
        return _DecoderSession(self.module, sampling)

    def drop_nothing(self) -> None:
        self.module.drop_nothing()

    def enable_activation_checkpointing(self) -> None:
        self.module.activation_checkpointing = True

    def cache_growth(self, dtype: torch.dtype) -> list[list[CacheGrowth]]:
        layers = []
        for block in self.module.blocks:
            parts = (block.mixer, *block.convolutions)
            state, with_one = (sum(part.cache_bytes(tokens, dtype) for part in parts) for tokens in (0, 1))
            layers.append([CacheGrowth(state, with_one - state, getattr(block.mixer, "window", None))])
        return layers

    def attention_shape(self) -> AttentionShape:
        config = self.module.config
        is_latent = any("latent" in name for name in config.mixers)
        d_cached = config.d_kv_latent + config.d_rotary if is_latent else None
        return AttentionShape(config.heads, config.d_head, d_cached)

    def hybrid_mixers(self, mambas: list[str]) -> list[tuple[str, int | None, bool]]:
        blocks = ((name, module) for name, module in self.module.named_modules() if isinstance(module, Block))
        mixers = ((f"{name}.mixer", block.mixer) for name, block in blocks)
        return [
            (name, index if index < len(self.module.blocks) else None, True)
            for index, (name, module) in enumerate(mixers)
            if not isinstance(module, NoMixer)
        ]

    def rebuilt(self, num_experts: int, top_k: int) -> Decoder:
        config = self.module.config.model_copy(update={"num_experts": num_experts, "top_k": top_k})
        return Decoder(config, self.module.head.out_features)


class _DecoderSession(Session):
    """It keeps no KV cache between prompts, since a decoder has no chat template."""

    has_limit = False  # the sampler drops the oldest tokens

    def __init__(self, model: Decoder, sampling: Sampling) -> None:
        drafts = len(model.mtp) if sampling.drafts is None else sampling.drafts
        self._sampler = Sampler(model, **vars(sampling) | {"drafts": drafts})
        self._context, self.speculation = model.config.context, self._sampler.speculation

    def complete(self, prompt: Sequence[int], count: int, should_stop: Callable[[int], bool]) -> None:
        self.prefilled = min(len(prompt), self._context)
        any(map(should_stop, islice(self._sampler(prompt), count)))

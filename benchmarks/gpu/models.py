"""A random model of Qwen3-30B-A3B's shape in transformers, with each implementation of its experts."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from benchmarks.gpu.checks import Job
from benchmarks.timing import medians

LAYERS, PROMPT_TOKENS, BATCH, DECODED_TOKENS = 48, 2048, 4, 4
RIVALS = {None: ("grouped_mm", "batched_mm"), "Q4_K": ("turnout_torch",)}


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type != "cuda" or not all(map(find_spec, ("transformers", "pydantic", "gguf"))):
        return
    for format, rivals in RIVALS.items():
        title = f"{format or 'bfloat16'}, tokens/s"
        yield f"{title} in prefill", partial(compare, prefill, format, rivals[:1])
        yield f"{title} in decoding", partial(compare, decode, format, rivals)
    yield "bfloat16, tokens/s forward and backward", partial(compare, train, None, RIVALS[None][:1], layers=8)


def compare(
    task: Callable[[nn.Module], tuple[Callable[[], Tensor], int]],
    format: str | None,
    rivals: tuple[str, ...],
    layers: int = LAYERS,
) -> str:
    model = random_model(format, layers)
    run, tokens = task(model)

    def run_with(implementation: str) -> None:
        for layer in model.model.layers:
            layer.mlp.experts.config._experts_implementation = implementation
        if not run().isfinite().all():
            raise RuntimeError(f"{implementation} gave values that are not finite")

    ways = {name: partial(run_with, name) for name in ("turnout_triton", *rivals)}
    seconds = medians(ways, rounds=1 if format else 5)
    return ", ".join(f"{name} {tokens / taken:,.1f}" for name, taken in seconds.items())


def prefill(model: nn.Module) -> tuple[Callable[[], Tensor], int]:
    tokens = _tokens(model, 1, PROMPT_TOKENS)
    return torch.no_grad()(lambda: model(tokens, logits_to_keep=1).logits), PROMPT_TOKENS


def decode(model: nn.Module) -> tuple[Callable[[], Tensor], int]:
    @torch.no_grad()
    def run() -> Tensor:
        token, kv_cache = first, None
        for _ in range(DECODED_TOKENS):
            output = model(token, past_key_values=kv_cache, use_cache=True)
            token, kv_cache = output.logits.argmax(-1), output.past_key_values
        return output.logits

    first = _tokens(model, 1, 1)
    return run, DECODED_TOKENS


def train(model: nn.Module) -> tuple[Callable[[], Tensor], int]:
    def run() -> Tensor:
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.model.layers[0].mlp.gate.weight.grad

    tokens = _tokens(model, BATCH, PROMPT_TOKENS)
    return run, tokens.numel()


def _tokens(model: nn.Module, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device="cuda")


@cache
def random_model(format: str | None, layers: int) -> nn.Module:
    """Its layers share their experts' memory, which is far larger than the GPU's cache."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    from benchmarks.large_model import D_HIDDEN, D_MODEL, EXPERTS, SHAPE, random_rows
    from turnout.hf.experts import set_projections
    from turnout.model.running import use_kernels
    from turnout.model.tensors import put, saved_tensors

    config = Qwen3MoeConfig(num_hidden_layers=layers, **SHAPE)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    with torch.device("cuda"):
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
        first, *others = (layer.mlp.experts for layer in model.model.layers)
        shapes = [(EXPERTS, D_HIDDEN, D_MODEL)] * 2 + [(EXPERTS, D_MODEL, D_HIDDEN)]
        set_projections(first, *(random_rows(shape, format) for shape in shapes))
        for experts in others:
            for name, weights in first.named_parameters():
                put(experts, [name], weights.detach())
        matrix = cache(partial(random_rows, format=format and "Q6_K"))
        for names, tensor in saved_tensors(model):
            if not tensor.is_meta:
                continue
            if tensor.dim() == 1:
                weights = torch.ones(tensor.shape, dtype=torch.bfloat16)
            elif names[0].endswith("embed_tokens.weight"):  # large, or attention makes all tokens route alike
                weights = random_rows(tensor.shape, format and "Q6_K", deviation=4.0)
            elif names[0].endswith("mlp.gate.weight"):
                weights = random_rows(tensor.shape)
            else:
                weights = matrix(tensor.shape).clone()
            put(model, names, weights)
    return use_kernels(model.eval())

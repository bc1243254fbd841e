"""`turnout compress`."""

import sys
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from turnout._output import is_gguf
from turnout._units import in_bytes, parse_bytes, parse_count
from turnout.cli import options
from turnout.cli.signals import writing_to

if TYPE_CHECKING:
    from turnout.saved.models import SavedModel

Bits = Literal["4", "8", "16", "int4", "int8", "mxfp8"] | None
_FORMATS: dict[str | None, Any] = {"4": "int4", "8": "int8", "16": None}
_SEARCHED: Any = (None, "int8", "int4")
_GGUF_SEARCHED: dict[Bits, tuple[str, ...]] = {
    None: ("Q2_K", "Q3_K", "Q4_K", "Q4_0", "Q5_K", "Q5_0", "Q6_K", "Q8_0"),
    **dict.fromkeys(("4", "int4"), ("Q4_K", "Q4_0")),
    **dict.fromkeys(("8", "int8"), ("Q8_0",)),
    "16": (),
}
_CACHE_CONTEXT, _HEAL_TOKENS = 4096, 512


def compress(
    model: options.Model,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder, or a new FILE.gguf.")],
    texts: options.Texts = None,
    keep_experts: Annotated[
        float | None, Option(metavar="FRACTION", help="Every layer keeps this share of its experts.")
    ] = None,
    keep_width: Annotated[
        float | None, Option(metavar="FRACTION", help="Every expert keeps this share of its hidden units.")
    ] = None,
    bits: Annotated[
        Bits, Option(help="Quantise the experts. 16 leaves them as they are, in a search too.")
    ] = None,
    dense_bits: Annotated[
        Bits, Option(help="As --bits, for projections, embeddings and shared experts.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(metavar="SIZE", help="Search for the best model whose weights fit in, say, 900MB or 40%."),
    ] = None,
    active_budget: Annotated[
        str | None, Option(metavar="N", help="Search with at most so many active parameters: 300M, or 80%.")
    ] = None,
    cache_budget: Annotated[
        str | None, Option(metavar="SIZE", help="Search with at most this much KV cache for one sequence.")
    ] = None,
    rounds: Annotated[
        int, Option(min=1, help="Reach the budget in so many rounds of search and healing.")
    ] = 1,
    saliency: Annotated[
        Literal["sum", "reap", "frequency"],
        Option(help="Rank experts by the sum of gate·‖output‖, its mean (REAP), or their token count."),
    ] = "sum",
    heal: Annotated[
        int,
        Option(min=0, metavar="STEPS", help=f"Then distil from the original, {_HEAL_TOKENS} tokens a step."),
    ] = 0,
    heal_experts: Annotated[
        bool, Option("--heal-experts", help="Healing trains the experts too, which needs far more memory.")
    ] = False,
    heal_rank: Annotated[
        int,
        Option(
            min=0,
            max=1024,
            metavar="R",
            help="Healing trains the experts and linear layers through LoRA of this rank.",
        ),
    ] = 0,
    learning_rate: options.DistillationRate = None,
    max_tokens: Annotated[
        int, Option(min=4, metavar="N", help="Calibration tokens in all, from the start of each TEXT.")
    ] = 8192,
    held_out: Annotated[
        list[Path] | None,
        Option(metavar="TEXT", help="Measure on this. By default on each TEXT's last tenth."),
    ] = None,
    eval_tokens: options.EvalTokens = 2048,
    context: options.Context = None,
    cache_context: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help=f"Tokens in the KV cache. By default {_CACHE_CONTEXT}, or the model's limit if lower.",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Count the KV caches that fit in this memory. By default the device's."),
    ] = None,
    seed: options.Seed = 0,
    text_field: options.TextField = None,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Shrink a model by pruning experts and quantising with GPTQ, and measure the loss of quality."""
    budgets = {
        "bytes": (parse_bytes, budget, "--budget"),
        "active_parameters": (parse_count, active_budget, "--active-budget"),
        "cache_bytes": (parse_bytes, cache_budget, "--cache-budget"),
    }
    limits = {
        key: partial(parse, text, flag) for key, (parse, text, flag) in budgets.items() if text is not None
    }
    for limit in limits.values():
        limit(1)  # so that a typing error shows at once
    shares = options.given({"--keep-experts": keep_experts, "--keep-width": keep_width})
    _check_flags(shares, bool(limits), bool(bits or dense_bits), rounds)
    if not heal and (heal_experts or heal_rank or learning_rate is not None):
        raise ValueError(
            "--heal-experts, --heal-rank and --learning-rate are for healing: pass --heal STEPS too"
        )
    if heal_experts and heal_rank:
        raise ValueError("--heal-experts trains all their weights and --heal-rank adapters: pass one of them")
    if limits and is_gguf(out):
        others = {"--active-budget": active_budget, "--cache-budget": cache_budget, "--heal": heal}
        others |= {"--rounds": rounds > 1, "mxfp8": "mxfp8" in (bits, dense_bits)}
        if flag := next(filter(others.get, others), None):
            raise ValueError(f"a search for a GGUF file does not take {flag}: leave it out, or pass a folder")
    memory_bytes = None if memory is None else parse_bytes(memory, "--memory")

    with writing_to(out, model) as output:
        from turnout.cli.progress import logged_stage
        from turnout.compress import pipeline
        from turnout.compress.candidates import Freedom, GGUFSearch
        from turnout.compress.needs import checked_needs
        from turnout.data.calibration import CalibrationText
        from turnout.data.conversation import has_chat_template
        from turnout.data.text import check_field, find_domains
        from turnout.loading import open_model
        from turnout.report.compressions import show_compression, write_compression_page
        from turnout.saved.models import Loading
        from turnout.train.distillation import Distillation, usual_learning_rate

        check_field([*(texts or []), *(held_out or [])], text_field)
        source = open_model(model, Loading(device, dtype, device_map, trust_remote_code))
        source.check_sparse()
        source.check_causal()
        source.check_context(context := context or source.usual_context)
        cache_tokens = cache_context or min(_CACHE_CONTEXT, source.longest_context or _CACHE_CONTEXT)
        request: pipeline.Even | pipeline.Search | GGUFSearch
        if limits and is_gguf(out):
            request = GGUFSearch(limits["bytes"], _GGUF_SEARCHED[bits], _GGUF_SEARCHED[dense_bits])
        elif limits:
            experts, dense = ([_format(flag)] if flag else _SEARCHED for flag in (bits, dense_bits))
            freedom = Freedom(experts, dense, active_budget is not None, cache_tokens)
            request = pipeline.Search(limits, freedom, rounds)
        else:
            request = pipeline.Even(keep_experts or 1, keep_width or 1, _format(bits), _format(dense_bits))
            request = request.for_gguf(source) if is_gguf(out) else request
        healing = Distillation(
            steps=heal,
            batch_size=max(1, _HEAL_TOKENS // context),
            context=context,
            learning_rate=usual_learning_rate(source, learning_rate),
            divergence="forward",
            freeze_experts=not heal_experts,
            rank=heal_rank,
            seed=seed,
        )
        job = pipeline.Job(request, saliency, healing if heal else None, cache_tokens, memory_bytes)
        forecast = pipeline.forecast(source, job, out)
        samples = CalibrationText.read(
            find_domains(texts or [], text_field),
            find_domains(held_out, text_field) if held_out else [],
            source.tokenizer,
            output.scratch,
            context=context,
            max_tokens=max_tokens,
            eval_tokens=eval_tokens,
        )
        print(checked_needs(source, forecast, samples, output), file=sys.stderr)
        if (base_bytes := _quantized_base_bytes(source)) and forecast.result_bytes > base_bytes:
            warnings.warn(
                f"the result will have about {in_bytes(forecast.result_bytes)}, more than the adapter's base "
                f"of {in_bytes(base_bytes)}: --budget SIZE or --bits 4 makes it smaller",
                stacklevel=1,
            )
        outcome = pipeline.compress(source, samples, job, output, logged_stage, write_compression_page)
        del samples  # its file is mapped, and Windows could not remove the scratch folder
    note = ""
    if base_bytes:
        note = (
            f"That is {outcome.after.bytes / base_bytes:.2f}× the adapter's base of {in_bytes(base_bytes)}. "
            "The original here is that base with the adapter merged in, in 8 bits."
        )
    show_compression(outcome, out, as_json, note, has_chat_template(source.tokenizer))


def _quantized_base_bytes(source: "SavedModel") -> int:
    """The size of an adapter's quantised GGUF base, which merging enlarges. It is 0 for other models."""
    is_merged = getattr(source, "adapter", None) and source.quantized_formats
    return Path(source.gguf_path).stat().st_size if is_merged and source.gguf_path else 0


def _format(bits: Bits) -> Any:
    return _FORMATS.get(bits, bits)


def _check_flags(shares: dict[str, float], searches: bool, quantises: bool, rounds: int) -> None:
    for flag, share in shares.items():
        if not 0 < share <= 1:
            raise ValueError(f"{flag} is a share, above 0 and at most 1: got {share:g}. For half, pass 0.5")
        if searches:
            raise ValueError(f"a budget lets the search choose for each layer: leave {flag} out")
    if not (shares or searches or quantises):
        raise ValueError("say how to compress: --keep-experts FRACTION, --bits N or --budget SIZE")
    if rounds > 1 and not searches:
        raise ValueError("--rounds repeats a search: it needs a budget")

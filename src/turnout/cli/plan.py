"""`turnout plan`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, TyperException

from turnout._units import (
    parse_bandwidth,
    parse_bytes,
    parse_count,
    parse_flops,
    parse_seconds,
    parse_share,
    parse_tokens,
)
from turnout.cli import options

_LEAST_RATE = 10**6  # a smaller one probably lacks its unit


def _amount(parse: Callable[[str, str], float], flag: str, metavar: str, help: str) -> Any:
    def parsed(text: str) -> float:
        try:
            return parse(text, flag)
        except ValueError as error:  # typer would show the text alone
            raise TyperException(str(error)) from None

    return Option(flag, parser=parsed, metavar=metavar, help=help)


def _rate(parse: Callable[[str, str], float], flag: str, metavar: str, help: str) -> Any:
    def with_a_unit(text: str, flag: str) -> float:
        if (amount := parse(text, flag)) < _LEAST_RATE:
            raise ValueError(f"{flag} of {text!r} is too small for any device: it may lack its unit")
        return amount

    return _amount(with_a_unit, flag, metavar, help)


def _size(flag: str, help: str) -> Any:
    return _amount(parse_tokens, flag, "N", help)


def plan(
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help="A Hugging Face name, a model's folder, a GGUF file, a config.json, the TOML settings of a "
            "run, or mixtral-8x7b, deepseek-v3, kimi-k3 or motif-3. Without one, give its sizes.",
        ),
    ] = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Use this measured load: a record.json, or its folder.")
    ] = None,
    workload: Annotated[
        Literal["train", "prefill", "decode", "finetune"] | None,
        Option(
            help="Train all weights, read prompts, generate, or train a LoRA adapter. By default train, or "
            "decode if the weights are quantised or offloaded."
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        _size("--tokens", "A step's tokens, in place of --batch-size. Decoding takes one for each sequence."),
    ] = None,
    batch_size: Annotated[
        int | None,
        _size(
            "--batch-size",
            "A step's sequences, over all devices. By default one device decodes 1 and several 64 each, and "
            "each fine-tunes on 1, or trains on or prefills 8K tokens.",
        ),
    ] = None,
    context: Annotated[
        int | None, _size("--context", "Tokens in a sequence. By default 4K, 512 in fine-tuning, or a run's.")
    ] = None,
    rank: Annotated[
        int | None, _size("--rank", "LoRA's rank. By default the one that `turnout finetune` would choose.")
    ] = None,
    devices: Annotated[int | None, _size("--devices", "By default 1, or as many as in the record.")] = None,
    expert_parallel: Annotated[
        int | None, _size("--expert-parallel", "The devices that share one copy of the experts.")
    ] = None,
    weight_format: Annotated[
        Literal["float32", "bfloat16", "mxfp8", "int8", "int4"] | None,
        Option(
            help="Plan all weights in this format. By default as they are saved, or in training bfloat16."
        ),
    ] = None,
    offload: Annotated[
        Literal["cpu"] | None,
        Option(
            help="Keep the experts in RAM beside a small GPU, and run them at this machine's CPU's rates."
        ),
    ] = None,
    host_memory: Annotated[
        int | None,
        _rate(parse_bytes, "--host-memory", "SIZE", "The RAM for --offload. By default this machine's."),
    ] = None,
    exchange_format: Annotated[
        Literal["none", "fp8", "mxfp8"], Option(help="Quantise the tokens in the all-to-all.")
    ] = "none",
    drop_rate: Annotated[
        float | None,
        _amount(parse_share, "--drop-rate", "SHARE", "The drop rate to size capacity for. By default 0.1%."),
    ] = None,
    acceptance: Annotated[
        float | None, _amount(parse_share, "--acceptance", "SHARE", "Draft acceptance rate. By default 85%.")
    ] = None,
    hardware: Annotated[
        str, Option(metavar="NAME", help="a100, h100, h200, b200, mi300x, or local to measure this machine.")
    ] = "h100",
    device: Annotated[str, Option(help=f"What --hardware local measures: {options.DEVICE_HELP}")] = "auto",
    flops: Annotated[
        float | None, _rate(parse_flops, "--flops", "RATE", "Dense bfloat16 FLOP/s, e.g. 600T.")
    ] = None,
    memory: Annotated[
        int | None, _rate(parse_bytes, "--memory", "SIZE", "A GPU's memory, or a CPU's RAM, e.g. 32GB.")
    ] = None,
    memory_bandwidth: Annotated[
        float | None, _rate(parse_bandwidth, "--memory-bandwidth", "RATE", "As in 3.35TB/s.")
    ] = None,
    link_bandwidth: Annotated[
        float | None,
        _rate(parse_bandwidth, "--link-bandwidth", "RATE", "Within a node, in each direction."),
    ] = None,
    network_bandwidth: Annotated[
        float | None,
        _amount(parse_bandwidth, "--network-bandwidth", "RATE", "Inter-node, per device, e.g. 400Gb/s."),
    ] = None,
    node_devices: Annotated[int | None, _size("--node-devices", "The devices of a node.")] = None,
    latency: Annotated[
        float | None, _amount(parse_seconds, "--latency", "TIME", "Per all-to-all. By default 20us.")
    ] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="A preset of `turnout train`.")] = None,
    experts: Annotated[int | None, _size("--experts", "Routed experts per layer. Overrides MODEL.")] = None,
    top_k: Annotated[int | None, _size("--top-k", "Experts per token. Overrides MODEL.")] = None,
    total_parameters: Annotated[
        int | None, _amount(parse_count, "--total-parameters", "N", "Parameters, as in 47B.")
    ] = None,
    active_parameters: Annotated[
        int | None, _amount(parse_count, "--active-parameters", "N", "Parameters that a token uses.")
    ] = None,
    depth: Annotated[int | None, _size("--depth", "The number of layers.")] = None,
    dense_layers: Annotated[int | None, Option(metavar="N", help="Layers without experts.")] = None,
    d_model: Annotated[int | None, _size("--d-model", "The model's width.")] = None,
    d_hidden: Annotated[int | None, _size("--d-hidden", "An expert's hidden width.")] = None,
    d_latent: Annotated[int | None, _size("--d-latent", "The width in which latent experts work.")] = None,
    shared_experts: Annotated[int | None, Option(metavar="N", help="Always-on experts.")] = None,
    activation: Annotated[str | None, Option(metavar="NAME", help="By default swiglu.")] = None,
    bias: Annotated[bool | None, Option("--bias", help="The experts have biases.")] = None,
    heads: Annotated[int | None, _size("--heads", "The number of attention heads.")] = None,
    kv_heads: Annotated[int | None, _size("--kv-heads", "The groups of grouped-query attention.")] = None,
    d_head: Annotated[int | None, _size("--d-head", "A head's width.")] = None,
    d_kv_latent: Annotated[int | None, _size("--d-kv-latent", "The width of MLA's cached latent.")] = None,
    d_rotary: Annotated[int | None, _size("--d-rotary", "The width of MLA's cached RoPE key.")] = None,
    window: Annotated[int | None, _size("--window", "The tokens of a sliding attention window.")] = None,
    global_every: Annotated[int | None, _size("--global-every", "Every Nth layer has no window.")] = None,
    vocabulary: Annotated[
        int | None, _size("--vocabulary", "Count a whole decoder, as `turnout train` would build it.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save plan.json, and report.html with the curves.")
    ] = None,
    details: Annotated[
        bool, Option("--details", help="Also compare formats, optimisers, KV caches, load and device counts.")
    ] = False,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Say whether a model fits, and how fast it would train, fine-tune or run. No weights are loaded."""
    arguments = {**locals(), "num_experts": experts}
    if device != "auto" and hardware != "local":
        raise ValueError("--device says what to measure: it needs --hardware local")
    if host_memory and not offload:
        raise ValueError(
            "--host-memory is the RAM beside a GPU: it needs --offload cpu. Without one, use --memory"
        )

    from turnout._folder import Folder
    from turnout.plan import Hardware, estimate
    from turnout.plan.plan import check_free_for_plan
    from turnout.plan.scenario import unquantized_format_for
    from turnout.report.plans import show_plan

    if out:
        check_free_for_plan(Folder(out))
    dtype = unquantized_format_for(weight_format)
    rates = Hardware.measured(device, dtype=dtype) if hardware == "local" else Hardware.named(hardware)
    rates = rates.replace(**_given(arguments, _RATES))
    host = Hardware.measured("cpu", dtype=dtype).replace(memory=host_memory) if host_memory else None
    result = estimate(
        model, hardware=rates, host=host, **_given(arguments, _SCENARIO), **_given(arguments, _SIZES)
    )
    if out:
        from turnout.report.plan_page import write_plan_page

        out.mkdir(parents=True, exist_ok=True)
        result.save(Folder(out).plan)
        write_plan_page(result, out)
    show_plan(result, out, as_json, with_details=details)


_SCENARIO = (
    "preset record workload tokens context devices expert_parallel weight_format exchange_format drop_rate "
    "acceptance trust_remote_code batch_size rank offload"
)
_RATES = "flops memory memory_bandwidth link_bandwidth network_bandwidth node_devices latency"
_SIZES = (
    "total_parameters active_parameters num_experts top_k "
    "depth dense_layers d_model d_hidden d_latent shared_experts activation bias heads kv_heads d_head "
    "d_kv_latent d_rotary window global_every vocabulary"
)


def _given(values: Mapping[str, Any], names: str) -> dict[str, Any]:
    return options.given({name: values[name] for name in names.split()})

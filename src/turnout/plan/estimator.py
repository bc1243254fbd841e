"""`estimate`: work out a `Plan` for a model, a workload and some hardware."""

from collections import Counter
from os import PathLike
from statistics import mode
from typing import TYPE_CHECKING, Any, Literal

from turnout._lora_defaults import LORA_CONTEXT
from turnout._sizes import check_sizes
from turnout._validation import reading
from turnout.plan import memory
from turnout.plan.advice import advice
from turnout.plan.decoding import decoding, intensity, tokens_per_pass
from turnout.plan.hardware import Hardware
from turnout.plan.load import formula_load, placed_load, simulated_load
from turnout.plan.lora import adapter_per_rank, usual_rank
from turnout.plan.models import shape_of
from turnout.plan.needs import needs
from turnout.plan.plan import Plan
from turnout.plan.scenario import (
    ACCEPTANCE,
    DROP_RATE,
    ExchangeFormat,
    Request,
    Scenario,
    WeightFormat,
    Workload,
    largest_group,
    usual_tokens,
)
from turnout.plan.shape import Shape
from turnout.plan.simulation import Measured, Unbiased
from turnout.plan.steps import scaled, steps
from turnout.plan.traffic import all_to_alls
from turnout.record.layer import LayerRecord
from turnout.record.record import Record

if TYPE_CHECKING:
    from torch import nn


def estimate(
    model: "str | PathLike[str] | nn.Module | None" = None,
    *,
    preset: str | None = None,
    record: Record | str | PathLike[str] | None = None,
    workload: Workload | None = None,
    tokens: int | None = None,
    context: int | None = None,
    devices: int | None = None,
    expert_parallel: int | None = None,
    hardware: Hardware | str = "h100",
    weight_format: WeightFormat | None = None,
    exchange_format: ExchangeFormat | None = None,
    drop_rate: float = DROP_RATE,
    acceptance: float = ACCEPTANCE,
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    rank: int | None = None,
    offload: Literal["cpu"] | None = None,
    host: Hardware | None = None,
    **sizes: Any,
) -> Plan:
    """Estimate what a model will cost to train, fine-tune or serve.

    Args:
        model: a module, a folder, a GGUF file, a config.json, the TOML settings of a run, a Hugging Face
            name, "mixtral-8x7b", "deepseek-v3", "kimi-k3" or "motif-3".
        preset: a preset of `turnout train`, in place of a model.
        record: a `Record`, or its file or folder. Its load is shown beside random routing's, and sets times.
        workload: by default "train", or "decode" if the weights are quantised. "finetune" is LoRA.
        tokens: the tokens in one step, over all devices. In decoding, each sequence adds one.
        batch_size: the sequences in one step, in place of `tokens`. By default one device decodes one, and
            several 64 each. Each fine-tunes on one, and trains on or prefills 8,192 tokens.
        context: the sequence length. By default 4,096, 512 in fine-tuning, or that of a run of Turnout's.
        devices: by default 1, or as many as the record's experts were spread over.
        expert_parallel: the devices that share one copy of the experts. By default as many as can.
        hardware: a `Hardware`, the name of a profile, or "local" to measure this machine.
        weight_format: by default the formats that the model is saved in, and in training "bfloat16".
        rank: LoRA's. By default the one that `turnout finetune` would choose.
        offload: with "cpu" the routed experts stay in RAM and run on `host`, by default this machine's CPU.
        drop_rate: the share of routing choices that may be dropped. The plan finds a capacity factor for it.
        acceptance: the probability that a draft token is accepted in speculative decoding.
        sizes: in place of a model: `total_parameters`, `active_parameters`, `vocabulary`, `bias`, and the
            sizes of `DecoderConfig`. With a model, `num_experts` and `top_k` change it.
    """
    _check_options(tokens, batch_size, weight_format, offload, host)
    options = {
        "tokens": tokens,
        "batch_size": batch_size,
        "context": context,
        "expert_parallel": expert_parallel,
    }
    given = {name for name, value in options.items() if value is not None}
    if isinstance(record, str | PathLike):
        record = Record.load(record)
    records = [layer for layer in record.layers if layer.tokens] if record is not None else []
    if record is not None and not records:
        raise ValueError("the record holds no tokens")
    ranks = max((len(layer.rank_counts or [0]) for layer in records), default=1)
    devices = ranks if devices is None else devices
    request = Request(workload or ("decode" if offload else None), weight_format, trust_remote_code)
    if hardware == "local":
        hardware = Hardware.measured(dtype=request.dtype)
    is_quantized = weight_format not in (None, "float32", "bfloat16")
    asked: dict[str, Any] = {
        "workload": request.workload or ("decode" if is_quantized else "train"),
        "devices": devices,
        "expert_parallel": 1 if expert_parallel is None else expert_parallel,
        "tokens": 1 << 40,
        "context": 4096 if context is None else context,
        "weight_format": weight_format or "bfloat16",
        "exchange_format": exchange_format or "none",
        "drop_rate": drop_rate,
        "acceptance": acceptance,
        "hardware": Hardware.named(hardware) if isinstance(hardware, str) else hardware,
        "rank": rank,
        "host": (host or Hardware.measured("cpu", dtype=request.dtype)) if offload else None,
    }
    with reading("cannot plan"):  # before a model is built, which takes seconds
        workload = Scenario.model_validate(asked).workload
    if records and model is None and not preset and not sizes.keys() & {"num_experts", "top_k"}:
        num_experts, top_k = mode((layer.num_experts, layer.top_k) for layer in records)
        records = [layer for layer in records if (layer.num_experts, layer.top_k) == (num_experts, top_k)]
        sizes |= {"num_experts": num_experts, "top_k": top_k}
    shape = shape_of(model, preset, sizes, request)
    _check_record(records, shape)

    if shape.saved_bytes and request.keeps_weights(is_quantized=True):
        asked["weight_format"], workload = "saved", request.workload or "decode"
    else:
        asked["weight_format"] = weight_format or shape.dtype
    max_group = _largest_allowed_group(shape, workload, expert_parallel)
    if offload and not shape.routed_parameters:
        raise ValueError(f"--offload moves the routed experts, and {shape.name} has none of a known size")
    if workload == "finetune":
        if not adapter_per_rank(shape):
            raise ValueError(
                "the adapter's size needs a model, or the parameters, --depth, --d-model and --heads"
            )
        asked["rank"], context = rank or usual_rank(shape), context or LORA_CONTEXT
    context = context or shape.context or 4096
    if batch_size:
        tokens = batch_size * (1 if workload == "decode" else context)
    settled = {
        "workload": workload,
        "expert_parallel": largest_group(devices, max_group),
        "tokens": usual_tokens(workload, devices, context) if tokens is None else tokens,
        "context": context,
    }
    with reading("cannot plan"):
        routed = scenario = Scenario.model_validate(asked | settled)
    if records and tokens is None:
        recorded_tokens = max(layer.tokens for layer in records)
        routed = scenario.model_copy(update={"tokens": recorded_tokens * scenario.groups})
    return _build_plan(shape, scenario, routed, records, max_group, given)


def _check_options(
    tokens: int | None, batch_size: int | None, weight_format: object, offload: object, host: object
) -> None:
    if batch_size is not None:
        check_sizes(batch_size=batch_size)
        if tokens is not None:
            raise ValueError("--batch-size counts a step's sequences and --tokens its tokens: pass only one")
    if weight_format == "saved":
        raise ValueError("a quantised model is planned as it is saved when weight_format is left out")
    if offload not in (None, "cpu"):
        raise ValueError(f"only offloading to 'cpu' can be planned, got {offload!r}")
    if host and not offload:
        raise ValueError("a host runs the offloaded experts: it needs offload='cpu'")


def _largest_allowed_group(shape: Shape, workload: Workload, expert_parallel: int | None) -> int:
    """Find the most devices that may share one copy of the experts."""
    fewest = min((layers.num_experts for layers in shape.layers), default=1)
    if expert_parallel and expert_parallel > fewest:
        raise ValueError(f"{expert_parallel:,} devices cannot share out the {fewest:,} experts of a layer")
    return 1 if workload == "finetune" else expert_parallel or fewest


def _check_record(records: list[LayerRecord], shape: Shape) -> None:
    if uneven := [layer.name for layer in records if len(set(Counter(layer.expert_ranks).values())) > 1]:
        raise ValueError(f"the record's ranks hold unequal numbers of the experts of {uneven[0]}")
    recorded = {(layer.top_k, layer.num_experts) for layer in records}
    planned = {(layers.top_k, layers.num_experts) for layers in shape.layers}
    if records and recorded != planned:
        got, wanted = (" and ".join(f"{k} of {e}" for k, e in sorted(side)) for side in (recorded, planned))
        raise ValueError(f"the record routes to {got} experts, but the model to {wanted or 'none'}")


def _build_plan(
    shape: Shape,
    scenario: Scenario,
    routed: Scenario,
    records: list[LayerRecord],
    max_group: int,
    given: set[str],
) -> Plan:
    """Build the plan. Expert loads use `routed`: `scenario`, by default with the record's token count."""
    same_ranks = [layer for layer in records if len(layer.rank_counts or ()) == scenario.expert_parallel]
    placement = {layer.name: layer.expert_ranks for layer in same_ranks if layer.expert_ranks}
    measured = Measured(records, placement) if records else None
    routings = measured or Unbiased()
    asked_step = steps(shape, routings, [scenario])
    scaling = [*asked_step, *steps(shape, routings, scaled(scenario, max_group))]
    scaling.sort(key=lambda step: step.devices)
    expert_figures: dict[str, Any] = {}
    if shape.layers:
        layers = shape.layers[0]
        loads = {"formula": formula_load(layers, routed)}
        loads["simulated"] = simulated_load(Unbiased(), layers, routed)
        if measured:
            loads["measured"] = simulated_load(measured, layers, routed)
            if placed := placed_load(loads["measured"], measured, layers, routed):
                loads["placed"] = placed
        expert_figures = {
            "loads": loads,
            "intensity": intensity(shape, scenario),
            "decoding": decoding(shape, routings, scenario),
            "all_to_all": all_to_alls(layers, scenario),
        }
    return Plan(
        model=shape,
        scenario=scenario,
        weights=memory.weights(shape, scenario),
        training=memory.training(shape, scenario),
        caches=memory.caches(shape, scenario),
        tokens_per_pass=tokens_per_pass(scenario.acceptance),
        step=next(iter(asked_step), None),
        scaling=scaling,
        memory=needs(shape, scenario),
        advice=advice(shape, scenario, scaling, given),
        **expert_figures,
    )

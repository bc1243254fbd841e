"""`estimate`: work out a `Plan` for a model, a workload and some hardware."""

from collections import Counter
from os import PathLike
from statistics import mode
from typing import TYPE_CHECKING, Any

from turnout._validation import reading
from turnout.plan import memory
from turnout.plan.decoding import decoding, intensity, tokens_per_pass
from turnout.plan.hardware import Hardware
from turnout.plan.load import formula_load, placed_load, simulated_load
from turnout.plan.models import shape_of
from turnout.plan.plan import Plan
from turnout.plan.scenario import (
    ExchangeFormat,
    Scenario,
    WeightFormat,
    Workload,
    largest_group,
    unquantized_format_for,
)
from turnout.plan.shape import Shape
from turnout.plan.simulation import Measured, Unbiased
from turnout.plan.steps import scaled, steps
from turnout.plan.traffic import all_to_alls
from turnout.record.layer import LayerRecord
from turnout.record.record import Record

if TYPE_CHECKING:
    from torch import nn

_USUAL_DEVICE_TOKENS = {"train": 8192, "prefill": 8192, "decode": 64}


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
    weight_format: WeightFormat = "bfloat16",
    exchange_format: ExchangeFormat | None = None,
    drop_rate: float = 0.001,
    acceptance: float = 0.85,
    trust_remote_code: bool = False,
    **sizes: Any,
) -> Plan:
    """Estimate what a model will cost to train or serve.

    Args:
        model: a module, a folder, a config.json, the TOML settings of a run, a Hugging Face name,
            "mixtral-8x7b", "deepseek-v3", "kimi-k3" or "motif-3".
        preset: a preset of `turnout train`, in place of a model.
        record: a `Record`, or its file or folder. Its load is shown beside random routing's, and sets times.
        workload: by default "train", or "decode" if the weights are quantised.
        tokens: the tokens in one step, over all devices. By default 8,192 on each, or 64 in decoding.
        context: the sequence length. By default 4,096, or the trained context of one of Turnout's own models.
        devices: by default 1, or as many as the record's experts were spread over.
        expert_parallel: the devices that share one copy of the experts. By default as many as can.
        hardware: a `Hardware`, the name of a profile, or "local" to measure this machine.
        drop_rate: the share of routing choices that may be dropped. The plan finds a capacity factor for it.
        acceptance: the probability that a draft token is accepted in speculative decoding.
        sizes: in place of a model: `total_parameters`, `active_parameters`, `vocabulary`, `bias`, and the
            sizes of `DecoderConfig`. With a model, `num_experts` and `top_k` change it.
    """
    if isinstance(record, str | PathLike):
        record = Record.load(record)
    if hardware == "local":
        hardware = Hardware.measured(dtype=unquantized_format_for(weight_format))
    records = [layer for layer in record.layers if layer.tokens] if record is not None else []
    if record is not None and not records:
        raise ValueError("the record holds no tokens")
    ranks = max((len(layer.rank_counts or [0]) for layer in records), default=1)
    devices = ranks if devices is None else devices
    workload = workload or ("train" if weight_format == unquantized_format_for(weight_format) else "decode")
    with reading("cannot plan"):  # before a model is built, which takes seconds
        asked = Scenario(
            workload=workload,
            devices=devices,
            expert_parallel=devices if expert_parallel is None else expert_parallel,
            tokens=1 << 40 if tokens is None else tokens,
            context=4096 if context is None else context,
            weight_format=weight_format,
            exchange_format=exchange_format or "none",
            drop_rate=drop_rate,
            acceptance=acceptance,
            hardware=Hardware.named(hardware) if isinstance(hardware, str) else hardware,
        )
    if records and model is None and not preset and not sizes.keys() & {"num_experts", "top_k"}:
        num_experts, top_k = mode((layer.num_experts, layer.top_k) for layer in records)
        records = [layer for layer in records if (layer.num_experts, layer.top_k) == (num_experts, top_k)]
        sizes |= {"num_experts": num_experts, "top_k": top_k}
    shape = shape_of(model, preset, sizes, asked.unquantized_format, trust_remote_code)
    _check_record(records, shape)

    fewest = min((layers.num_experts for layers in shape.layers), default=1)
    if expert_parallel is not None and asked.expert_parallel > fewest:
        raise ValueError(f"{expert_parallel:,} devices cannot share out the {fewest:,} experts of a layer")
    max_group = fewest if expert_parallel is None else asked.expert_parallel
    context = asked.context if context else shape.context or asked.context
    usual = max(_USUAL_DEVICE_TOKENS[asked.workload], 0 if asked.workload == "decode" else context)
    settled = {
        "expert_parallel": largest_group(asked.devices, max_group),
        "tokens": asked.devices * usual if tokens is None else tokens,
        "context": context,
    }
    with reading("cannot plan"):
        routed = scenario = Scenario.model_validate(dict(asked) | settled)
    if records and tokens is None:
        recorded_tokens = max(layer.tokens for layer in records)
        routed = scenario.model_copy(update={"tokens": recorded_tokens * scenario.groups})
    return _build_plan(shape, scenario, routed, records, max_group)


def _check_record(records: list[LayerRecord], shape: Shape) -> None:
    if uneven := [layer.name for layer in records if len(set(Counter(layer.expert_ranks).values())) > 1]:
        raise ValueError(f"the record's ranks hold unequal numbers of the experts of {uneven[0]}")
    recorded = {(layer.top_k, layer.num_experts) for layer in records}
    planned = {(layers.top_k, layers.num_experts) for layers in shape.layers}
    if records and recorded != planned:
        got, wanted = (" and ".join(f"{k} of {e}" for k, e in sorted(side)) for side in (recorded, planned))
        raise ValueError(f"the record routes to {got} experts, but the model to {wanted or 'none'}")


def _build_plan(
    shape: Shape, scenario: Scenario, routed: Scenario, records: list[LayerRecord], max_group: int
) -> Plan:
    """Build the plan. Expert loads use `routed`: `scenario`, by default with the record's token count."""
    same_ranks = [layer for layer in records if len(layer.rank_counts or ()) == scenario.expert_parallel]
    placement = {layer.name: layer.expert_ranks for layer in same_ranks if layer.expert_ranks}
    measured = Measured(records, placement) if records else None
    routings = measured or Unbiased()
    asked_step = steps(shape, routings, [scenario])
    scaling = [*asked_step, *steps(shape, routings, scaled(scenario, max_group))]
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
            "intensity": intensity(layers, scenario),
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
        scaling=sorted(scaling, key=lambda step: step.devices),
        **expert_figures,
    )

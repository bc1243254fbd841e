"""`estimate`: from a model and a scenario to a `Plan`."""

from collections import Counter
from os import PathLike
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
    wide_format_beside,
    widest_spread,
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
_USUAL_CONTEXT = 4096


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
    """What a model will cost to train or serve.

    Args:
        model: a module, a folder, a config.json, the TOML settings of a run, a Hugging Face name,
            "mixtral-8x7b", "deepseek-v3", "kimi-k3" or "motif-3".
        preset: one of `turnout train`'s, in place of a model.
        record: or its file or folder. Its load stands beside an unbiased router's, and enters the times.
        workload: by default "train", or "decode" if the weights are quantised.
        tokens: of one step on all devices. By default 8,192 on each, or 64 in decoding.
        context: by default 4,096, or that of one of Turnout's own models.
        devices: by default 1, or as many as the record's experts were spread over.
        expert_parallel: the devices that share one copy of the experts. By default as many as can.
        hardware: or the name of a profile, or "local" to measure it.
        drop_rate: the share of the choices for which a capacity factor is sought.
        acceptance: the chance that a draft is accepted in speculative decoding.
        sizes: in place of a model: `total_parameters`, `active_parameters`, `vocabulary`, `bias`, and the
            sizes of `DecoderConfig`. With a model, `num_experts` and `top_k` change it.
    """
    if isinstance(record, str | PathLike):
        record = Record.load(record)
    if hardware == "local":
        hardware = Hardware.measured(dtype=wide_format_beside(weight_format))
    records = [layer for layer in record.layers if layer.tokens] if record is not None else []
    if record is not None and not records:
        raise ValueError("the record holds no tokens")
    ranks = max((len(layer.rank_counts or [0]) for layer in records), default=1)
    devices = ranks if devices is None else devices
    workload = workload or ("train" if weight_format == wide_format_beside(weight_format) else "decode")
    with reading("cannot plan"):  # before a model is built, which takes seconds
        asked = Scenario(
            workload=workload,
            devices=devices,
            expert_parallel=devices if expert_parallel is None else expert_parallel,
            tokens=1 << 40 if tokens is None else tokens,
            context=_USUAL_CONTEXT if context is None else context,
            weight_format=weight_format,
            exchange_format=exchange_format or "none",
            drop_rate=drop_rate,
            acceptance=acceptance,
            hardware=Hardware.named(hardware) if isinstance(hardware, str) else hardware,
        )
    if records and model is None and not preset and not sizes.keys() & {"num_experts", "top_k"}:
        num_experts, top_k = Counter((one.num_experts, one.top_k) for one in records).most_common(1)[0][0]
        records = [one for one in records if (one.num_experts, one.top_k) == (num_experts, top_k)]
        sizes |= {"num_experts": num_experts, "top_k": top_k}
    shape = shape_of(model, preset, sizes, asked.wide_format, trust_remote_code)
    _check_record(records, shape)

    fewest = min((layers.num_experts for layers in shape.layers), default=1)
    if expert_parallel is not None and asked.expert_parallel > fewest:
        raise ValueError(f"{expert_parallel:,} devices cannot share out the {fewest:,} experts of a layer")
    most_spread = fewest if expert_parallel is None else asked.expert_parallel
    context = asked.context if context else shape.context or asked.context
    usual = max(_USUAL_DEVICE_TOKENS[asked.workload], 0 if asked.workload == "decode" else context)
    settled = {
        "expert_parallel": widest_spread(asked.devices, most_spread),
        "tokens": asked.devices * usual if tokens is None else tokens,
        "context": context,
    }
    with reading("cannot plan"):
        routed = scenario = Scenario.model_validate(dict(asked) | settled)
    if records and tokens is None:
        routed = scenario.model_copy(update={"tokens": max(one.tokens for one in records) * scenario.groups})
    return _answers(shape, scenario, routed, records, most_spread)


def _check_record(records: list[LayerRecord], shape: Shape) -> None:
    if uneven := [one.name for one in records if len(set(Counter(one.expert_ranks).values())) > 1]:
        raise ValueError(f"the record's ranks hold unequal numbers of the experts of {uneven[0]}")
    theirs = {(one.top_k, one.num_experts) for one in records}
    if records and theirs != (own := {(layers.top_k, layers.num_experts) for layers in shape.layers}):
        recorded, planned = (" and ".join(f"{k} of {e}" for k, e in sorted(one)) for one in (theirs, own))
        raise ValueError(f"the record routes to {recorded} experts, but the model to {planned or 'none'}")


def _answers(
    shape: Shape, scenario: Scenario, routed: Scenario, records: list[LayerRecord], most_spread: int
) -> Plan:
    """`routed` has the batch whose load is shown."""
    placement = {
        one.name: one.expert_ranks
        for one in records
        if one.expert_ranks and max(one.expert_ranks) + 1 == scenario.expert_parallel
    }
    measured = Measured(records, placement) if records else None
    routings = measured or Unbiased()
    own = steps(shape, routings, [scenario])
    scaling = [*own, *steps(shape, routings, scaled(scenario, most_spread))]
    of_experts: dict[str, Any] = {}
    if shape.layers:
        layers = shape.layers[0]
        loads = {
            "formula": formula_load(layers, routed),
            "simulated": simulated_load(Unbiased(), layers, routed),
        }
        if measured:
            loads["measured"] = simulated_load(measured, layers, routed)
            if placed := placed_load(loads["measured"], measured, layers, routed):
                loads["placed"] = placed
        of_experts = {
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
        step=next(iter(own), None),
        scaling=sorted(scaling, key=lambda step: step.devices),
        **of_experts,
    )

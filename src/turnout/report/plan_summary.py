"""The sections that every plan shows: what was planned, what to try next, the memory and the step time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from turnout._output import is_gguf
from turnout._units import in_binary_bytes, in_bytes, in_count, in_seconds
from turnout.plan.hardware import Hardware
from turnout.plan.lora import adapter_parameters
from turnout.plan.plan import Plan
from turnout.plan.verdict import token_rate

Rows = list[Sequence[str]]  # the first is the header

_ACTIONS = {
    "train": "Training",
    "prefill": "Prefilling",
    "decode": "Decoding",
    "finetune": "LoRA fine-tuning",
}
_LEAST_SHARE = 0.001  # of a step, for a part to be shown
_PARTS = {
    "compute": "compute: GEMMs and attention",
    "memory": "memory traffic",
    "offloaded_experts": "the experts, on the CPU",
    "recomputation": "recomputing checkpointed layers",
    "stragglers": "waiting for the busiest experts",
    "all_to_all": "all-to-all: tokens to experts and back",
    "sharding": "data-parallel communication",
}


@dataclass(frozen=True)
class Section:
    """One titled part of a plan's report. Its `notes` say what the figures assume, and `items` are a list."""

    name: str
    title: str
    tables: list[Rows] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    items: list[str] = field(default_factory=list)


def introduction(plan: Plan) -> list[str]:
    """Describe the model, the workload and the hardware, in a paragraph each."""
    scenario, hardware = plan.scenario, plan.scenario.hardware
    devices = f"{scenario.devices:,} × {hardware.name}" if scenario.devices > 1 else hardware.name
    if scenario.expert_parallel > 1:
        devices += f", with the experts split over {scenario.expert_parallel:,} of them"
    rates = f"{'Each' if scenario.devices > 1 else 'It'} has {_rates(hardware, scenario.devices)}"
    if hardware.borrows_rates:
        rates += " --flops and --memory-bandwidth replace the assumed rates."
    if not scenario.has_real_speed:
        flags = "--hardware local to measure this machine, or --flops and --memory-bandwidth"
        memory = f"{in_binary_bytes(hardware.memory or 0)} ({in_bytes(hardware.memory or 0)})"
        rates = f"It is taken for a GPU with {memory} of memory. For a CPU, or for the speed, pass {flags}."
    lines = [
        f"Model: {' '.join([_model(plan), *plan.model.notes])}",
        f"Workload: {_workload(plan)}",
        f"Hardware: {devices}. {rates}",
    ]
    return lines + ([f"CPU for the experts: {_rates(host, 1)}"] if (host := scenario.host) else [])


def summary(plan: Plan) -> Iterator[Section]:
    if plan.memory:
        yield from [_advice(plan)] * (plan.memory.fits is False and plan.format > 1)
        yield from (_memory(plan), _step(plan))


def _model(plan: Plan) -> str:
    total, active, layers = plan.total_parameters, plan.active_parameters, plan.model.layers
    text = f"{plan.model.name} has {in_count(total) if total else 'an unknown number of'} parameters."
    if layers:
        text += f" A token takes {layers[0].top_k:,} of {layers[0].num_experts:,} experts"
        text += f", and uses {in_count(active)} of the parameters." if active else "."
    return text


def _workload(plan: Plan) -> str:
    scenario, context = plan.scenario, f"{plan.scenario.context:,}"
    sequences, rest = divmod(scenario.tokens, scenario.sequence_tokens)
    if scenario.workload == "decode":
        batch = _counted(sequences, "sequence") + " at once" * (sequences > 1)
        batch += f", at a context of {context} tokens"
    elif rest:
        batch = f"{_counted(scenario.tokens, 'token')} a step, in sequences of up to {context}"
    else:
        batch = f"{_counted(sequences, 'sequence')} of {context} tokens a step"
    formats = f"as saved ({', '.join(plan.model.saved_formats) or 'unquantised'})"
    weights = formats if scenario.weight_format == "saved" else f"in {scenario.weight_format}"
    text = f"{_ACTIONS[scenario.workload]}{' on' * scenario.learns} {batch}, with the weights {weights}."
    if scenario.rank:
        trained = in_count(sum(adapter_parameters(plan.model, scenario.rank)))
        text += f" The adapter has rank {scenario.rank}, and {trained} parameters."
    return text


def _rates(hardware: Hardware, devices: int) -> str:
    """List the values that this many devices use, and say where they come from."""
    forms: dict[str, Callable[[float], str]] = {
        "memory": lambda size: f"{in_binary_bytes(round(size))} of memory",
        "memory_bandwidth": lambda rate: f"{_rate(rate)} of bandwidth",
        "flops": lambda rate: f"{rate / 1e12:.4g} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.3g} GFLOP/s",
    }
    if devices > 1:
        forms["link_bandwidth"] = lambda rate: f"links of {_rate(rate)} in nodes of {hardware.node_devices:,}"
    if devices > hardware.node_devices:
        forms["network_bandwidth"] = lambda rate: f"a network of {_rate(rate)}"
    by_source: dict[str, list[str]] = {}
    for name, form in forms.items():
        if value := getattr(hardware, name):
            by_source.setdefault("as given" if name in hardware.given else hardware.other_source, []).append(
                form(value)
            )
    return "; ".join(f"{', '.join(values)} ({source})" for source, values in by_source.items()) + "."


def _advice(plan: Plan) -> Section:
    if plan.advice:
        return Section("advice", "What to try next", items=plan.advice)
    note = "No usual remedy is enough. Try more --memory, more --devices or fewer --experts."
    return Section("advice", "What to try next", notes=[note])


def _memory(plan: Plan) -> Section:
    memory, scenario = plan.memory, plan.scenario
    assert memory
    labels = {
        "weights": {"train": "weights and gradients", "finetune": "frozen weights"}.get(
            scenario.workload, "weights"
        ),
        "optimizer": "AdamW's state",
        "adapter": "adapter, gradients and AdamW",
        "kv_cache": f"KV cache of {_counted(scenario.device_sequences, 'sequence')}",
        "activations": "activations" + ", checkpointed" * memory.activation_checkpointing,
        "software": "Python and its libraries",
    }
    columns = (
        {"on the GPU": memory.device, "in RAM": memory.host} if scenario.host else {"size": memory.device}
    )
    rows: Rows = [("", *columns)]
    for name, label in labels.items():
        if any(name in parts for parts in columns.values()):
            rows.append(
                (label, *(in_binary_bytes(one[name]) if name in one else "" for one in columns.values()))
            )
    rows.append(("total", *(in_binary_bytes(sum(parts.values())) for parts in columns.values())))
    title = "Memory" + " per device" * (scenario.devices > 1)
    return Section("memory", title, [rows], list(_memory_notes(plan)))


def _memory_notes(plan: Plan) -> Iterator[str]:
    memory, scenario, cache = plan.memory, plan.scenario, plan.caches.get("own")
    assert memory
    if scenario.workload == "train":
        sharded = ", sharded over all devices as in FSDP" * (scenario.devices > 1)
        yield f"Training takes 16 bytes for each parameter{sharded}."
    elif scenario.devices > 1 and plan.model.layers:
        yield "Each device holds " + (
            "the whole model." if scenario.expert_parallel == 1 else "its experts, and all the other weights."
        )
    if not scenario.learns and plan.model.cache is None:
        yield "The KV cache is unknown: for a model given by its sizes, add --depth and --heads."
    elif scenario.workload == "decode" and memory.fits and cache and cache.sequences:
        room = _counted(cache.sequences, "such sequence")
        room += " on all devices together" * (scenario.devices > 1)
        yield f"There is room for {room}. --batch-size and --context change the KV cache."
    if (
        scenario.host
        and scenario.weight_format == "saved"
        and is_gguf(plan.model.name)
        and not scenario.learns
    ):
        yield "Run it with --dtype bfloat16, or a GGUF file's KV cache is twice as large on a GPU."
    if scenario.workload != "decode" and "activations" not in memory.device:
        yield "Activations are left out" + (": they need --depth and --d-model." if plan.format > 1 else ".")


def _step(plan: Plan) -> Section:
    scenario, hardware = plan.scenario, plan.scenario.hardware
    if not (step := plan.step):
        return Section(
            "step", "Step time", notes=[f"Unknown: it needs {missing_for_step(plan, scenario.devices)}."]
        )
    rows: Rows = [("", "time", "share")]
    for name, label in _PARTS.items():
        if (share := step.parts.get(name, 0) / step.seconds) >= _LEAST_SHARE:
            rows.append((label, in_seconds(step.parts[name]), f"{share:.1%}"))
    rows.append(("total", in_seconds(step.seconds), ""))
    if_it_fitted = " if it fitted" * (step.fits is False)
    notes = [f"That is {token_rate(step)} tokens/s{' in all' * (scenario.devices > 1)}{if_it_fitted}."]
    if step.parts["stragglers"]:
        notes.append(
            f"The load is {'as recorded' if 'measured' in plan.loads else 'that of random routing'}."
        )
    if not hardware.uses_host_memory:
        notes.append("It assumes peak rates and no overlap, and has not been checked on a GPU.")
    if not scenario.has_real_speed:
        notes.append(f"These are not your device's rates: {_rates(hardware, scenario.devices)}")
    notes += ["Attention's FLOPs are unknown, and left out."] * (not plan.model.attention)
    return Section("step", "Step time", [rows], notes)


def missing_for_step(plan: Plan, devices: int) -> str:
    """Name the flags without which a step on this many devices cannot be timed."""
    hardware = plan.scenario.hardware
    if plan.always_on_parameters is None:
        return "--total-parameters and --active-parameters"
    if hardware.link_bandwidth and (hardware.network_bandwidth or devices <= hardware.node_devices):
        return "--depth and --d-model"
    return "--link-bandwidth and --network-bandwidth"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _rate(bytes_per_second: float) -> str:
    return f"{in_bytes(round(bytes_per_second))}/s"

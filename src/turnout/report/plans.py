"""Format a plan as sections of tables and text, shared by the terminal and HTML reports."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnout._folder import Folder
from turnout._units import in_binary_bytes, in_bytes, in_count, in_seconds
from turnout.plan.load import CAPACITY_FACTORS
from turnout.plan.plan import Plan
from turnout.report.printing import plain_console, printable, table

Rows = list[Sequence[str]]  # the first is the header
_WIDEST_TABLE = 80
_OPTIMIZERS = {"adamw": "AdamW", "momentum": "Muon or momentum", "adamw_8bit": "8-bit AdamW"}
_ACTIONS = {"train": "Training on", "prefill": "Prefilling", "decode": "Decoding"}


@dataclass(frozen=True)
class Section:
    """One titled part of a plan's report. Its `notes` say what the figures assume."""

    name: str
    title: str
    tables: list[Rows] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def show_plan(plan: Plan, folder: Path | None, as_json: bool) -> None:
    page = folder and str(Folder(folder).report.resolve())
    if as_json:
        print(json.dumps(plan.model_dump(mode="json") | {"report": page}))
        return
    console = plain_console()
    console.width = max(console.width, _WIDEST_TABLE)  # or rich would drop the labels
    console.print(printable(plan.model.name), style="bold")
    console.print(*map(printable, introduction(plan)))
    for section in sections(plan):
        console.print(f"\n{section.title}", style="bold")
        for header, *rows in section.tables:
            drawn = table(*header)
            for row in rows:
                drawn.add_row(*row)
            console.print(drawn, "", sep="\n")
        console.print(*section.notes, style="dim")
    if page:
        print(f"\nReport: {printable(page)}")


def introduction(plan: Plan) -> list[str]:
    scenario, hardware = plan.scenario, plan.scenario.hardware
    spread = f", with the experts spread over {scenario.expert_parallel:,}" * (scenario.devices > 1)
    rates = [
        f"{hardware.flops / 1e12:.4g} TFLOP/s",
        f"{_shown(hardware.memory, in_bytes)} at {_rate(hardware.memory_bandwidth)}",
        f"links {_shown(hardware.link_bandwidth, _rate)} among {hardware.node_devices:,} devices",
        f"network {_shown(hardware.network_bandwidth, _rate)}",
    ]
    return [
        *plan.model.notes,
        f"{_ACTIONS[scenario.workload]} {scenario.tokens:,} tokens a step, in {scenario.weight_format} "
        f"with a context of {scenario.context:,}, on {scenario.devices:,} × {hardware.name}"
        f"{spread if plan.model.layers else ''}: {', '.join(rates)} ({hardware.source}).",
    ]


def sections(plan: Plan) -> Iterator[Section]:
    yield _parameters(plan)
    yield _memory(plan)
    yield _cache(plan)
    if plan.model.layers:
        yield from (_load(plan), _capacity(plan), _decoding(plan), _all_to_all(plan))
    yield _step(plan)


def _parameters(plan: Plan) -> Section:
    total, active, floor = plan.total_parameters, plan.active_parameters, plan.always_on_parameters
    counts = {"total": total, "active": active} | ({"always on": floor} if plan.model.layers else {})
    rows: Rows = [("", "parameters", "exactly", "of the total")]
    for label, count in counts.items():
        share = f"{count / total:.3%}" if count is not None and total else ""
        rows.append((label, _shown(count, in_count), _shown(count, "{:,}".format, ""), share))
    notes = []
    if shapes := plan.model.layers:
        layers = shapes[0]
        notes.append(f"A token takes {layers.top_k:,} of {layers.num_experts:,} experts: {layers.ratio:.2%}.")
        if len(shapes) > 1:
            notes.append(f"The layers have {len(shapes)} shapes. Per-layer figures are for the commonest.")
        if active and floor is not None:
            notes.append(
                f"{floor / active:.1%} of the active parameters are always on. So halving that ratio "
                f"would save {(1 - floor / active) / 2:.1%} of them, "
                f"and no sparsity more than {1 - floor / active:.1%}."
            )
    return Section("parameters", "Parameters", [rows], [*notes, "Embeddings count whole."])


def _memory(plan: Plan) -> Section:
    if not plan.weights:
        return Section("memory", "Memory", notes=["Unknown: it needs the total parameters."])
    weights: Rows = [("weights in", "all", "only experts", "on a device", "sequences that fit")]
    for name, use in plan.weights.items():
        sizes = (use.bytes, use.experts_alone_bytes, use.device_bytes)
        weights.append((name, *(_shown(size, in_binary_bytes, "") for size in sizes), _shown(use.sequences)))
    training: Rows = [("training with", "its state", "with weights and gradients", "on a device")]
    for name, optimizer in plan.training.items():
        totals = (optimizer.state_bytes, optimizer.bytes, optimizer.device_bytes)
        training.append((_OPTIMIZERS[name], *map(in_binary_bytes, totals)))
    notes = [
        "Where only the experts take a format, the other weights stay unquantised.",
        "In serving, every device holds all but the experts whole.",
        "Training shards everything, and keeps float32 master weights. Activations are never counted.",
    ]
    return Section("memory", "Memory", [weights, training], notes)


def _cache(plan: Plan) -> Section:
    title = f"KV cache of {plan.scenario.context:,} tokens"
    if not plan.caches:
        return Section("cache", title, notes=["Unknown. For bare numbers, give --depth and --heads."])
    rows: Rows = [("attention", "one sequence", "sequences that fit")]
    for cache in plan.caches.values():
        rows.append((cache.description, in_binary_bytes(cache.bytes), _shown(cache.sequences)))
    return Section("cache", title, [rows], [f"Values are {plan.scenario.unquantized_format}."])


def _load(plan: Plan) -> Section:
    figures = {
        "CV of the counts": ("cv", "{:.3f}"),
        "straggler factor, expert": ("straggler_expert", "{:.3f}"),
        "straggler factor, device": ("straggler_device", "{:.3f}"),
        "idle share": ("idle_share", "{:.1%}"),
        f"capacity factor to drop {100 * plan.scenario.drop_rate:.3g}%": ("capacity_factor", "{:.3f}"),
    }
    rows: Rows = [("", *plan.loads)]
    for label, (name, form) in figures.items():
        rows.append((label, *(form.format(getattr(load, name)) for load in plan.loads.values())))
    notes = [
        "A straggler factor is the highest load over the mean. A step waits for the busiest device.",
        "The first two columns are an unbiased router's, and the formula's stragglers a quick overestimate.",
    ]
    if "measured" in plan.loads:
        notes.append("Measured is the mean over the record's layers, in batches of its tokens.")
    if "placed" in plan.loads:
        notes.append("Placed moves the experts to suit this very record, so other text will gain less.")
    experts = plan.model.layers[0].num_experts
    if experts % (devices := plan.scenario.expert_parallel):
        notes.append(
            f"{devices:,} devices cannot hold equally many of {experts:,} experts, as `shard` needs."
        )
    if devices < min(plan.scenario.devices, experts):
        notes.append(f"The devices form {plan.scenario.groups:,} equal groups, which each hold every expert.")
    each = (tokens := plan.loads["formula"].tokens) * plan.model.layers[0].ratio
    return Section("load", f"Load of a batch of {tokens:,} tokens, {each:,.1f} for an expert", [rows], notes)


def _capacity(plan: Plan) -> Section:
    rows: Rows = [("factor", *(f"{factor:g}" for factor in CAPACITY_FACTORS))]
    for name, label in (("formula", ""), ("measured", ", measured")):
        for metric in ("dropped", "padding") if name in plan.loads else ():
            shares = (getattr(capacity, metric) for capacity in plan.loads[name].capacities)
            rows.append((metric + label, *map(_share, shares)))
    notes = ["Drops are a share of the choices, and padding of the whole batch's capacity slots."]
    return Section("capacity", "Capacity", [rows], notes)


def _decoding(plan: Plan) -> Section:
    intensity = plan.intensity
    assert intensity
    drafts = plan.decoding[0].speed_ups
    rows: Rows = [("sequences", "experts touched", *(f"{count} drafted" for count in drafts))]
    for batch in plan.decoding:
        speed_ups = (f"{gain:.2f}×" for gain in batch.speed_ups.values())
        rows.append((f"{batch.sequences:,}", f"{batch.experts_touched:,.1f}", *speed_ups))
    yields = ", ".join(f"{tokens:.3f} tokens with {count}" for count, tokens in plan.tokens_per_pass.items())
    notes = [
        f"The experts do {intensity.flops_per_byte:,.1f} FLOPs for each byte that they read. The device can "
        f"do {intensity.ridge:,.1f}, so they are compute-bound from {intensity.compute_bound_tokens:,.0f} "
        "tokens.",
        f"If {plan.scenario.acceptance:.0%} of drafts are accepted, a pass yields {yields}.",
        *["The table has the speed-up on one device, if drafting is free."] * bool(drafts),
    ]
    return Section("decoding", "Intensity and decoding", [rows], notes)


def _all_to_all(plan: Plan) -> Section:
    title = "All-to-all of one layer"
    if not plan.all_to_all:
        return Section("all-to-all", title, notes=["Unknown: it needs --d-model."])
    is_spread = plan.scenario.expert_parallel > 1
    rows: Rows = [("tokens in", "at most", "time", *["once for a device", "time"] * is_spread)]
    for name, traffic in plan.all_to_all.items():
        sent = [in_bytes(traffic.bytes), _shown(traffic.seconds, in_seconds)] * is_spread
        rows.append((name, in_bytes(traffic.max_bytes), _shown(traffic.max_seconds, in_seconds), *sent))
    notes = [
        "Forward, there and back, for an unbiased router. At most, a token is sent to each of its experts.",
        "Turnout sends it once to each device. The bytes are those of all devices, which send at once."
        if is_spread
        else "Here no token leaves its device: the time is that of one link.",
    ]
    return Section("all-to-all", title, [rows], notes)


def _step(plan: Plan) -> Section:
    if not plan.scaling:
        return Section("step", "Step time", notes=["Unknown: it needs the total and the active parameters."])
    rows: Rows = [("devices", "experts over", "step", "tokens/s", "bottleneck", "on a device", "fits")]
    for row in plan.scaling:
        devices = (f"{row.devices:,}{' ←' * (row == plan.step)}", f"{row.expert_parallel:,}")
        speed = (in_seconds(row.seconds), in_count(row.tokens / row.seconds))
        bottleneck = f"{part_name(row.bottleneck)} {row.parts[row.bottleneck] / row.seconds:.0%}"
        fits = {True: "yes", False: "no", None: "unknown"}[row.fits]
        rows.append((*devices, *speed, bottleneck, in_binary_bytes(row.device_bytes), fits))
    notes = []
    if step := plan.step:
        parts = (f"{part_name(name)} {in_seconds(time)}" for name, time in step.parts.items() if time)
        notes.append(f"On {step.devices:,}: {', '.join(parts)}.")
    if plan.scaling[-1].devices < 4096:
        hardware = plan.scenario.hardware
        has_rates = hardware.link_bandwidth and hardware.network_bandwidth
        needed = "--depth and --d-model" if has_rates else "--link-bandwidth and --network-bandwidth"
        notes.append(f"More devices need {needed}.")
    if plan.scenario.workload != "train" and plan.model.cache is None:
        notes.append("The KV cache is unknown, so its bytes and the time to read them are left out.")
    notes += [
        f"Each device has {plan.scenario.device_tokens:,} tokens, and works at the rates above.",
        f"Nothing overlaps, and an exchange takes {in_seconds(plan.scenario.hardware.latency)} to start.",
        "There is no tensor or pipeline parallelism, and each device of a group holds at least one expert.",
        *["Attention's FLOPs are unknown, and left out."] * (not plan.model.attention),
    ]
    return Section("step", "Step time", [rows], notes)


def part_name(part: str) -> str:
    return part.replace("_", "-")


def _shown(value: Any, form: Callable[[Any], str] = "{:,}".format, unknown: str = "unknown") -> str:
    return unknown if value is None else form(value)


def _rate(bytes_per_second: float) -> str:
    return f"{in_bytes(round(bytes_per_second))}/s"


def _share(share: float) -> str:
    if share < 5e-5:
        return "<.01%" if share else "0"
    return f"{share:.2%}" if share < 0.1 else f"{share:.1%}"

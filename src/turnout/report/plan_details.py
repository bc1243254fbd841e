"""The sections of a plan that compare alternatives, or give the figures behind its step time."""

from collections.abc import Callable, Iterator
from typing import Any

from turnout._units import in_binary_bytes, in_bytes, in_count, in_seconds
from turnout.plan.load import CAPACITY_FACTORS
from turnout.plan.plan import Plan
from turnout.plan.steps import SCALES
from turnout.plan.verdict import token_rate
from turnout.report.plan_summary import Rows, Section, missing_for_step

_OPTIMIZERS = {"adamw": "AdamW", "momentum": "Muon or momentum", "adamw_8bit": "8-bit AdamW"}


def details(plan: Plan) -> Iterator[Section]:
    if plan.weights:
        yield from (_parameters(plan), _formats(plan), _optimizers(plan))
    yield _cache(plan)
    if plan.model.layers:
        yield from (_load(plan), _capacity(plan), _decoding(plan), _all_to_all(plan))
    if plan.scaling and not plan.scenario.host:
        yield _scaling(plan)


def _parameters(plan: Plan) -> Section:
    total, active, floor = plan.total_parameters, plan.active_parameters, plan.always_on_parameters
    counts = {"total": total, "active": active} | ({"always on": floor} if plan.model.layers else {})
    rows: Rows = [("", "parameters", "exactly", "of the total")]
    for label, count in counts.items():
        share = f"{count / total:.3%}" if count is not None and total else ""
        rows.append((label, _shown(count, in_count), _shown(count, "{:,}".format, ""), share))
    notes = []
    if len(shapes := plan.model.layers) > 1:
        notes.append(f"The layers have {len(shapes)} shapes. Per-layer figures are for the commonest.")
    if shapes and active and floor is not None:
        always_on = floor / active
        notes.append(
            "Every token uses the always-on parameters: attention, embeddings and shared experts. "
            f"They are {always_on:.1%} of the active ones. Halving top-k saves {(1 - always_on) / 2:.1%}."
        )
    return Section("parameters", "Parameters", [rows], notes)


def _formats(plan: Plan) -> Section:
    rows: Rows = [("format", "for all weights", "for the experts alone")]
    for name, use in plan.weights.items():
        sizes = (_shown(size, in_binary_bytes, "") for size in (use.bytes, use.experts_alone_bytes))
        rows.append(("as saved" if name == "saved" else name, *sizes))
    note = f"Where the experts alone are quantised, the other weights stay in {plan.model.dtype}."
    return Section("formats", "The whole model in each weight format", [rows], [note])


def _optimizers(plan: Plan) -> Section:
    rows: Rows = [("optimiser", "its state", "with weights and gradients")]
    for name, use in plan.training.items():
        rows.append((_OPTIMIZERS[name], in_binary_bytes(use.state_bytes), in_binary_bytes(use.bytes)))
    note = "These are totals over all devices, with float32 master weights and without activations."
    return Section("optimizers", "Training every weight with each optimiser", [rows], [note])


def _cache(plan: Plan) -> Section:
    title = f"KV cache of {plan.scenario.context:,} tokens"
    if not plan.caches:
        return Section(
            "cache", title, notes=["Unknown. For a model given by its sizes, add --depth and --heads."]
        )
    rows: Rows = [("attention", "one sequence", "sequences that fit in decoding")]
    for name, cache in plan.caches.items():
        label = "this model's" if name == "own" else f"if it had {cache.description}"
        rows.append((label, in_binary_bytes(cache.bytes), _shown(cache.sequences)))
    return Section("cache", title, [rows], [f"The keys and values are in {plan.model.dtype}."])


def _load(plan: Plan) -> Section:
    devices = plan.scenario.expert_parallel
    of_devices = {
        "busiest device over the mean": ("straggler_device", "{:.3f}×"),
        "expert time spent waiting for it": ("idle_share", "{:.1%}"),
    }
    figures = {
        "coefficient of variation": ("cv", "{:.3f}"),
        "busiest expert over the mean": ("straggler_expert", "{:.3f}×"),
        **(of_devices if devices > 1 else {}),
        f"capacity factor to drop {100 * plan.scenario.drop_rate:.3g}%": ("capacity_factor", "{:.3f}"),
    }
    rows: Rows = [("", *plan.loads)]
    for label, (name, form) in figures.items():
        rows.append((label, *(form.format(getattr(load, name)) for load in plan.loads.values())))
    notes = ["The first two columns are for random routing. The formula overestimates the busiest."]
    if "measured" in plan.loads:
        notes.append("Measured is the mean over the record's layers, in batches of its tokens.")
    if "placed" in plan.loads:
        notes.append(
            "Placed moves experts between the devices to suit this record, so other text gains less."
        )
    experts = plan.model.layers[0].num_experts
    if experts % devices:
        notes.append(
            f"Turnout's expert parallelism needs equal shares, and {devices:,} does not divide {experts:,}."
        )
    if devices < min(plan.scenario.devices, experts):
        notes.append(f"The devices form {plan.scenario.groups:,} equal groups, which each hold every expert.")
    each = (tokens := plan.loads["formula"].tokens) * plan.model.layers[0].ratio
    return Section(
        "load", f"Expert load in a batch of {tokens:,}: {each:,.1f} tokens for each", [rows], notes
    )


def _capacity(plan: Plan) -> Section:
    rows: Rows = [("capacity factor", *(f"{factor:g}" for factor in CAPACITY_FACTORS))]
    for name, label in (("formula", ""), ("measured", ", measured")):
        for metric in ("dropped", "padding") if name in plan.loads else ():
            shares = (getattr(capacity, metric) for capacity in plan.loads[name].capacities)
            rows.append((metric + label, *map(_share, shares)))
    notes = ["Dropped is the share of routing choices over capacity, and padding that of empty slots."]
    return Section("capacity", "What a capacity limit would drop", [rows], notes)


def _decoding(plan: Plan) -> Section:
    intensity = plan.intensity
    assert intensity
    drafts = plan.decoding[0].speed_ups
    rows: Rows = [("sequences", "experts read", *(f"{count} drafted" for count in drafts))]
    for batch in plan.decoding:
        speed_ups = (f"{gain:.2f}×" for gain in batch.speed_ups.values())
        rows.append((f"{batch.sequences:,}", f"{batch.experts_touched:,.1f}", *speed_ups))
    yields = ", ".join(f"{tokens:.3f} tokens with {count}" for count, tokens in plan.tokens_per_pass.items())
    notes = [
        f"The experts do {intensity.flops_per_byte:,.1f} FLOPs for each byte that they read. The device can "
        f"do {intensity.ridge:,.1f}, so they are compute-bound from {intensity.compute_bound_tokens:,.0f} "
        "tokens.",
        f"If {plan.scenario.acceptance:.0%} of drafts are accepted, a pass yields {yields}.",
        *["The table has speculation's speed-up on one device, if drafting is free."] * bool(drafts),
    ]
    return Section("decoding", "Batched and speculative decoding", [rows], notes)


def _all_to_all(plan: Plan) -> Section:
    title = "All-to-all of one layer"
    if not plan.all_to_all:
        return Section("all-to-all", title, notes=["Unknown: it needs --d-model."])
    is_spread = plan.scenario.expert_parallel > 1
    rows: Rows = [("tokens in", "at most", "time", *["sent once per device", "time"] * is_spread)]
    for name, traffic in plan.all_to_all.items():
        sent = [in_bytes(traffic.bytes), _shown(traffic.seconds, in_seconds)] * is_spread
        rows.append((name, in_bytes(traffic.max_bytes), _shown(traffic.max_seconds, in_seconds), *sent))
    notes = [
        "Forward, there and back, for random routing. At most, a token is sent to each of its experts.",
        "Turnout sends it once to each device. The bytes are those of all devices, which send at once."
        if is_spread
        else "Here no token leaves its device: the time is that of one link.",
    ]
    return Section("all-to-all", title, [rows], notes)


def _scaling(plan: Plan) -> Section:
    rows: Rows = [("devices", "experts on", "step", "tokens/s", "bottleneck", "per device", "fits")]
    for row in plan.scaling:
        devices = (f"{row.devices:,}{' ←' * (row == plan.step)}", f"{row.expert_parallel:,}")
        speed = (in_seconds(row.seconds), token_rate(row), part_name(row.bottleneck))
        fits = {True: "yes", False: "no", None: "unknown"}[row.fits]
        rows.append((*devices, *speed, in_binary_bytes(row.needed_bytes), fits))
    notes = [
        f"Each device keeps its tokens: {plan.scenario.device_tokens:,} a step.",
        f"An all-to-all takes {in_seconds(plan.scenario.hardware.latency)} to start.",
        "There is no tensor or pipeline parallelism.",
    ]
    if checkpointed := [row.devices for row in plan.scaling if "recomputation" in row.parts]:
        notes.append(
            f"On up to {max(checkpointed):,} devices, the activations are checkpointed to save memory."
        )
    if plan.scaling[-1].devices < SCALES[-1]:
        notes.append(f"More devices need {missing_for_step(plan, SCALES[-1])}.")
    return Section("scaling", "On other numbers of devices", [rows], notes)


def part_name(part: str) -> str:
    return part.replace("_", "-")


def _shown(value: Any, form: Callable[[Any], str] = "{:,}".format, unknown: str = "unknown") -> str:
    return unknown if value is None else form(value)


def _share(share: float) -> str:
    if share < 5e-5:
        return "<.01%" if share else "0"
    return f"{share:.2%}" if share < 0.1 else f"{share:.1%}"

"""What to try when a scenario does not fit. Each remedy is planned, and offered only if it then fits."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from turnout._lora_defaults import LORA_CONTEXT, USABLE_SHARE
from turnout._units import in_binary_bytes
from turnout.plan.lora import adapter_per_rank, usual_rank
from turnout.plan.needs import Needs, needs
from turnout.plan.scenario import VALUE_BYTES, Scenario, usual_tokens
from turnout.plan.shape import Shape
from turnout.plan.steps import Step

_SHORTEST_CONTEXT = 512
_FEWEST_BITS = 3  # for a weight. Below that a model is not worth making.


class _Remedy(NamedTuple):
    """Flags to add, what they mean, and the fields of the scenario that they change."""

    flags: dict[str, object]
    meaning: str
    changes: dict[str, Any]

    def plus(self, other: "_Remedy") -> "_Remedy":
        meaning = f"{self.meaning}, and {other.meaning}"
        return _Remedy(self.flags | other.flags, meaning, self.changes | other.changes)


def advice(
    shape: Shape, scenario: Scenario, scaling: Sequence[Step], given: Collection[str] = ()
) -> list[str]:
    """List ways to make the scenario fit, each as flags or a command, a colon, and what it would need.

    Args:
        given: the options that the user set. A remedy's flags must override them, and not clash with them.
    """
    if not (now := needs(shape, scenario)) or now.fits is not False:
        return []

    def first(remedies: Iterable[_Remedy]) -> str | None:
        lines = (_if_it_fits(shape, scenario, _overriding(one, scenario, given)) for one in remedies)
        return next(filter(None, lines), None)

    def best(remedies: list[_Remedy]) -> str | None:
        """Prefer a remedy that leaves some memory to spare."""
        return first(sorted(remedies, key=lambda one: _is_tight(shape, scenario, one)))

    def with_smaller_steps(remedies: list[_Remedy]) -> Iterator[_Remedy]:
        for one in remedies:
            yield from map(one.plus, _smaller_steps(shape, scenario.model_copy(update=one.changes)))

    lines = [smaller := first(_smaller_steps(shape, scenario))]
    if scenario.workload == "train":
        lines += map(best, _other_workloads(shape, scenario))
    else:
        for remedies in (list(_formats(scenario)), list(_offloading(shape, scenario))):
            lines.append(best(remedies) or (None if smaller else first(with_smaller_steps(remedies))))
    lines.append(first(_more_devices(scenario, scaling)))
    return [*filter(None, lines), *_other_commands(shape, scenario, now)]


def first_that_fits(scenario: Scenario, scaling: Sequence[Step]) -> Step | None:
    """Find the fewest devices, beyond the scenario's, on which all that is known fits."""
    return next((one for one in scaling if one.devices > scenario.devices and one.fits is not False), None)


def _overriding(remedy: _Remedy, scenario: Scenario, given: Collection[str]) -> _Remedy:
    """Add the flags for what a remedy changes, where the user's own flags would take a default's place."""
    changed, flags = scenario.model_copy(update=remedy.changes), dict(remedy.flags)
    for name in ("context", "expert_parallel"):
        if name in given and getattr(changed, name) != getattr(scenario, name):
            flags[f"--{name.replace('_', '-')}"] = getattr(changed, name)
    if "tokens" in remedy.changes and "tokens" in given:
        flags.pop("--batch-size", None)
        flags["--tokens"] = changed.tokens
    elif "tokens" in remedy.changes and "batch_size" in given:
        flags["--batch-size"] = changed.tokens // changed.sequence_tokens
    return remedy._replace(flags=flags)


def _if_it_fits(shape: Shape, scenario: Scenario, remedy: _Remedy) -> str | None:
    found = needs(shape, changed := scenario.model_copy(update=remedy.changes))
    if not found or found.fits is False:
        return None
    where = f" on the GPU and {in_binary_bytes(found.host_bytes)} of RAM" if changed.host else ""
    where += " per device" * (changed.devices > 1)
    flags = " ".join(f"{flag} {value}" for flag, value in remedy.flags.items())
    return f"{flags}: {remedy.meaning}. That needs {in_binary_bytes(found.device_bytes)}{where}."


def _is_tight(shape: Shape, scenario: Scenario, remedy: _Remedy) -> bool:
    found = needs(shape, changed := scenario.model_copy(update=remedy.changes))
    return not found or found.fullness(changed) > USABLE_SHARE


def _batch_flag(scenario: Scenario, tokens: int) -> dict[str, object]:
    sequences, rest = divmod(tokens, scenario.sequence_tokens)
    return {"--tokens": tokens} if rest else {"--batch-size": sequences}


def _smaller_steps(shape: Shape, scenario: Scenario) -> Iterator[_Remedy]:
    """Yield the largest smaller batch that fits, or else the smallest, and then ever shorter contexts."""
    least = scenario.devices * scenario.sequence_tokens

    def is_too_large(count: int) -> bool:
        return not _if_it_fits(shape, scenario, _Remedy({}, "", {"tokens": count * least}))

    if counts := range(1, scenario.device_sequences):
        tokens = least * max(bisect_left(counts, True, key=is_too_large), 1)
        yield _Remedy(_batch_flag(scenario, tokens), "take fewer sequences at once", {"tokens": tokens})
    context = scenario.context
    while (context := context // 2) >= _SHORTEST_CONTEXT:
        tokens = scenario.devices * (1 if scenario.workload == "decode" else context)
        yield _Remedy(
            {"--context": context, "--batch-size": scenario.devices},
            "shorten the context",
            {"context": context, "tokens": tokens},
        )


def _format(name: str) -> _Remedy:
    meaning = "keep the weights in bfloat16" if name == "bfloat16" else f"compress the weights to {name}"
    return _Remedy({"--weight-format": name}, meaning, {"weight_format": name})


def _formats(scenario: Scenario) -> Iterator[_Remedy]:
    """Yield smaller formats for a model that is not quantised yet, or whose format was only assumed."""
    for name in ("bfloat16", "int8", "int4") if scenario.weight_format != "saved" else ():
        if VALUE_BYTES[name] < VALUE_BYTES[scenario.weight_format]:
            yield _format(name)


def _offloading(shape: Shape, scenario: Scenario) -> Iterator[_Remedy]:
    is_one_gpu = scenario.devices == 1 and not scenario.hardware.uses_host_memory
    if scenario.host or not (is_one_gpu and shape.routed_parameters):
        return
    host = scenario.hardware.model_copy(update={"memory": None})  # the line says how much RAM it takes
    remedy = _Remedy({"--offload": "cpu"}, "keep the experts in RAM and run them on the CPU", {"host": host})
    yield remedy if scenario.weight_format in ("saved", "int4") else remedy.plus(_format("int4"))


def _other_workloads(shape: Shape, scenario: Scenario) -> Iterator[list[_Remedy]]:
    """Training is the default workload, so its user may have meant to fine-tune the model or to run it."""
    formats, devices = [_format(name) for name in ("bfloat16", "int8", "int4")], scenario.devices
    if adapter_per_rank(shape) and not shape.context:  # LoRA is not for Turnout's own decoder
        changes = {"workload": "finetune", "rank": usual_rank(shape), "expert_parallel": 1}
        changes |= {"context": LORA_CONTEXT, "tokens": devices * LORA_CONTEXT}
        meaning = f"train only a LoRA adapter on sequences of {LORA_CONTEXT} tokens"
        yield list(map(_Remedy({"--workload": "finetune"}, meaning, changes).plus, formats))
    if devices == 1:
        changes = {"workload": "decode", "tokens": 1}
        decode = _Remedy({"--workload": "decode"}, "generate instead of training", changes)
        yield list(map(decode.plus, formats))


def _more_devices(scenario: Scenario, scaling: Sequence[Step]) -> list[_Remedy]:
    if not (step := first_that_fits(scenario, scaling)):
        return []
    flags: dict[str, object] = {"--devices": step.devices}
    if step.tokens != usual_tokens(scenario.workload, step.devices, scenario.context):
        flags |= _batch_flag(scenario, step.tokens)
    changes = step.model_dump(include={"devices", "expert_parallel", "tokens"})
    return [_Remedy(flags, "use more devices, each with as many tokens as now", changes)]


def _other_commands(shape: Shape, scenario: Scenario, now: Needs) -> Iterator[str]:
    """Name the commands that help on one machine, and that no flag of a plan stands for."""
    if scenario.workload == "train" or scenario.devices > 1 or not shape.routed_parameters:
        return
    limit, others = scenario.hardware.memory or 0, now.device_bytes - now.device.get("weights", 0)
    budget = int(USABLE_SHARE * limit - others) // 10**8 * 10**8
    is_worth_making = 8 * budget >= _FEWEST_BITS * (shape.total_parameters or 0)
    if scenario.weight_format == "saved" and is_worth_making and not scenario.host:
        command = f"turnout compress MODEL TEXT --budget {budget / 1e9:g}GB --out small.gguf"
        yield f"{command}: make a smaller file, which leaves some memory to spare."
    if scenario.hardware.uses_host_memory and others < limit:
        command = "finetune MODEL DATA --out DIR" if scenario.learns else "generate MODEL PROMPT"
        yield f"turnout {command} --offload disk: read each expert from disk when needed, which is slow."

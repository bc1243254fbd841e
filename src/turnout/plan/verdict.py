"""The sentences that a plan opens with: whether it fits, how fast it is, and what bounds its step."""

from collections.abc import Sequence

from turnout._lora_defaults import USABLE_SHARE
from turnout._units import in_binary_bytes
from turnout.plan.advice import first_that_fits
from turnout.plan.needs import Needs
from turnout.plan.scenario import Scenario
from turnout.plan.steps import Step

_BOUNDS = {
    "compute": "Compute bounds",
    "memory": "Memory bandwidth bounds",
    "stragglers": "Uneven expert load bounds",
    "all_to_all": "All-to-all bounds",
    "sharding": "Data-parallel communication bounds",
    "offloaded_experts": "The experts on the CPU bound",
    "recomputation": "Recomputation bounds",
}


def verdict(scenario: Scenario, memory: Needs | None, step: Step | None, scaling: Sequence[Step]) -> str:
    if memory is None:
        return "Whether it fits is unknown: give --total-parameters, or name a model."
    sentences = [_fit(scenario, memory)]
    if memory.fits is False and (larger := first_that_fits(scenario, scaling)):
        # Several devices decode more sequences by default than this counts.
        batch = f", for {larger.tokens:,} sequences at once" * (scenario.workload == "decode")
        fit = "Fits" if larger.fits else "The weights fit"
        sentences.append(f"{fit} from {larger.devices:,} devices{batch}.")
    if step and scenario.has_real_speed:
        if memory.fits is not False:
            is_checked = scenario.hardware.uses_host_memory and scenario.workload != "train"
            qualifier = "About" if is_checked else "At best"
            sentences.append(f"{qualifier} {token_rate(step)} tokens/s.")
        if memory.fits is not False or scenario.devices > 1:
            sentences.append(f"{_BOUNDS[step.bottleneck]} the step.")
    if scenario.workload == "train" and scenario.devices == 1:  # the default, which may not have been meant
        sentences.append("That is to train every weight: fine-tuning and decoding need less.")
    return " ".join(sentences)


def token_rate(step: Step) -> str:
    """Format a step's tokens per second with the two digits that an estimate can claim."""
    return f"{float(f'{step.tokens / step.seconds:.2g}'):,.15g}"


def _fit(scenario: Scenario, memory: Needs) -> str:
    amounts = _amount(memory.device_bytes, scenario.hardware.memory) + " per device" * (scenario.devices > 1)
    if scenario.host:
        amounts += f" on the GPU, and {_amount(memory.host_bytes, scenario.host.memory)} of RAM"
    if memory.fits is False:
        return f"Does not fit: needs {amounts}."
    if memory.fits:
        return (
            f"Fits{', with little to spare' * (memory.fullness(scenario) > USABLE_SHARE)}: needs {amounts}."
        )
    if scenario.knows_memory:
        return f"Fits without the KV cache, whose size is unknown: needs {amounts}."
    return f"Needs {amounts}. The memory's size is unknown."


def _amount(needed: int, limit: int | None) -> str:
    """Format "156 of 80 GiB", with as many decimals as tell the two sizes apart."""
    if not limit:
        return in_binary_bytes(needed)
    if min(needed, limit) < 2**30:
        return f"{in_binary_bytes(needed)} of {in_binary_bytes(limit)}"
    for decimals in range(4):
        sizes = [round(size / 2**30, decimals + (size < 10 * 2**30)) for size in (needed, limit)]
        if sizes[0] != sizes[1]:
            break
    return f"{sizes[0]:,.12g} of {sizes[1]:,.12g} GiB"

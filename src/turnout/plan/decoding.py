"""Decoding by batch size: the experts' arithmetic intensity, and the gain from speculative decoding."""

from pydantic import BaseModel

from turnout.plan.scenario import Scenario
from turnout.plan.shape import Shape
from turnout.plan.simulation import Routings
from turnout.plan.steps import dense_work, expert_work

DRAFTS = (1, 2, 3)
_BATCH_SIZES = [4**power for power in range(6)]


class Intensity(BaseModel):
    """The arithmetic intensity of the expert GEMMs, and the batch size at which they become compute-bound."""

    tokens_per_expert: float
    flops_per_byte: float
    ridge: float
    compute_bound_tokens: float


class Decoding(BaseModel):
    """Decoding estimates for one batch size on one device.

    `speed_ups` maps the number of draft tokens to speculative decoding's speed-up, if drafting is free.
    """

    sequences: int
    experts_touched: float
    speed_ups: dict[int, float]


def intensity(shape: Shape, scenario: Scenario) -> Intensity:
    layers, ridge = shape.layers[0], (scenario.host or scenario.hardware).ridge
    per_token = 2 / shape.value_bytes(scenario.weight_format).experts
    return Intensity(
        tokens_per_expert=(tokens := scenario.group_tokens * layers.ratio),
        flops_per_byte=per_token * max(tokens, 1),  # an expert that is read has a token
        ridge=ridge,
        compute_bound_tokens=ridge / per_token / layers.ratio,
    )


def tokens_per_pass(acceptance: float) -> dict[int, float]:
    return {drafts: sum(acceptance**kept for kept in range(drafts + 1)) for drafts in DRAFTS}


def decoding(shape: Shape, routings: Routings, scenario: Scenario) -> list[Decoding]:
    """Estimate speculative decoding's speed-up at each batch size.

    Verifying the draft tokens reads more experts' weights, which lowers the gain.
    """
    scenario = scenario.model_copy(update={"workload": "decode", "rank": None})

    def seconds(sequences: int, drafts: int) -> float:
        tokens = sequences * (drafts + 1)
        total = sum(dense_work(shape, scenario, tokens, sequences))
        for layers in shape.layers:
            work = expert_work(shape, layers, scenario)
            total += tokens * layers.top_k * work.compute + routings.touched(layers, tokens) * work.memory
        return total

    yields = {} if shape.always_on_parameters is None else tokens_per_pass(scenario.acceptance)
    rows = []
    for sequences in _BATCH_SIZES:
        gains = {n: tokens * seconds(sequences, 0) / seconds(sequences, n) for n, tokens in yields.items()}
        touched = routings.touched(shape.layers[0], sequences)
        rows.append(Decoding(sequences=sequences, experts_touched=touched, speed_ups=gains))
    return rows

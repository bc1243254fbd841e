"""Why a sparse model needs a large batch, and what speculation gains at a small one."""

from pydantic import BaseModel

from turnout.plan.scenario import VALUE_BYTES, Scenario
from turnout.plan.shape import ExpertLayers, Shape
from turnout.plan.simulation import Routings
from turnout.plan.work import dense_work, expert_work

DRAFTS = (1, 2, 3)
_SEQUENCES = [4**power for power in range(6)]


class Intensity(BaseModel):
    """Of the experts' products. From `compute_bound_tokens` on, they take longer than reading the weights."""

    tokens_per_expert: float
    flops_per_byte: float
    ridge: float
    compute_bound_tokens: float


class Decoding(BaseModel):
    """`speed_ups` are by the number of drafts, on one device, if drafting is free."""

    sequences: int
    experts_touched: float
    speed_ups: dict[int, float]


def intensity(layers: ExpertLayers, scenario: Scenario) -> Intensity:
    per_token, ridge = 2 / VALUE_BYTES[scenario.weight_format], scenario.hardware.ridge
    return Intensity(
        tokens_per_expert=(tokens := scenario.group_tokens * layers.ratio),
        flops_per_byte=per_token * max(tokens, 1),  # an expert that is read has a token
        ridge=ridge,
        compute_bound_tokens=ridge / per_token / layers.ratio,
    )


def tokens_per_pass(acceptance: float) -> dict[int, float]:
    return {drafts: sum(acceptance**kept for kept in range(drafts + 1)) for drafts in DRAFTS}


def decoding(shape: Shape, routings: Routings, scenario: Scenario) -> list[Decoding]:
    """A pass that checks drafts touches more experts, which takes back part of the gain."""
    scenario = scenario.model_copy(update={"workload": "decode"})

    def seconds(sequences: int, drafts: int) -> float:
        tokens = sequences * (drafts + 1)
        total = sum(dense_work(shape, scenario, tokens, sequences))
        for layers in shape.layers:
            work = expert_work(layers, scenario)
            total += tokens * layers.top_k * work.compute + routings.touched(layers, tokens) * work.memory
        return total

    yields = {} if shape.always_on_parameters is None else tokens_per_pass(scenario.acceptance)
    return [
        Decoding(
            sequences=sequences,
            experts_touched=routings.touched(shape.layers[0], sequences),
            speed_ups={
                drafts: tokens * seconds(sequences, 0) / seconds(sequences, drafts)
                for drafts, tokens in yields.items()
            },
        )
        for sequences in _SEQUENCES
    ]

"""The size of the LoRA adapter that `turnout finetune` would train."""

from turnout._lora_defaults import default_rank
from turnout.plan.shape import Shape, Split


def adapter_per_rank(shape: Shape) -> Split | None:
    """Count an adapter of rank 1, which has as many parameters as its matrices have inputs and outputs.

    Without a model to count on, each layer is taken to have four square matrices outside its experts.
    """
    if shape.adapter_per_rank:
        return shape.adapter_per_rank
    experts = 0
    for layers in shape.layers:
        if not (layers.parameters and layers.count and layers.d_token):
            return None
        experts += (
            layers.parameters // layers.d_token + 2 * layers.d_token * layers.num_experts * layers.count
        )
    return Split(experts, 8 * shape.depth * shape.d_model) if shape.depth and shape.d_model else None


def adapter_parameters(shape: Shape, rank: int | None) -> Split:
    per_rank = adapter_per_rank(shape) if rank else None
    return Split(rank * per_rank.experts, rank * per_rank.rest) if rank and per_rank else Split(0, 0)


def usual_rank(shape: Shape) -> int:
    return default_rank(sum(adapter_parameters(shape, 1)))

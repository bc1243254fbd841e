"""The defaults of `turnout finetune` that `turnout plan` predicts with. Neither package imports the other."""

LORA_CONTEXT = 512  # unless the chats are longer
PROGRAM_BYTES = 800_000_000  # Python, torch, transformers and one layer's temporaries
USABLE_SHARE = 0.85  # of the memory. The system needs the rest, so beyond it activations are checkpointed.
_USUAL_RANK, _MOST_PARAMETERS = 8, 200_000_000  # with gradients and AdamW's moments, those are 3.2 GB


def default_rank(parameters_per_rank: float) -> int:
    """Choose LoRA's rank: halve the usual one while the adapter would be too large."""
    rank = _USUAL_RANK
    while rank > 1 and rank * parameters_per_rank > _MOST_PARAMETERS:
        rank //= 2
    return rank

"""A run's log: one line of `metrics.jsonl` for each optimiser step, and `diverged.json` if one failed."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from turnout._validation import FormatNumber, reading


class StepMetrics(BaseModel):
    """One step's metrics. Losses are in nats per token, and lists have one entry per MoE layer."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    step: int
    loss: float  # next-token cross-entropy, without auxiliary losses
    tokens: int | None = None  # trained on so far
    custom_loss: float | None = None
    mtp_loss: float | None = None
    val_loss: float | None = None  # always on the same `eval_tokens`
    final_val_loss: float | None = None  # at the last step, on `final_eval_tokens`
    val_bits_per_byte: float | None = None
    final_val_bits_per_byte: float | None = None
    seconds: float
    tokens_per_second: float
    mfu: float | None = None  # model FLOP utilisation, of the device's measured dense rate
    grad_norm: float
    learning_rate: float
    weighted_loss: float
    z_loss: float
    dropped_share: float = 0.0
    scores: list[float]  # load-balancing losses
    max_loads: list[float]
    straggler_factors: list[float] | None = None

    @property
    def reported_val_loss(self) -> float | None:
        """The validation loss to report: at the last step the one on the larger, final sample."""
        return self.val_loss if self.final_val_loss is None else self.final_val_loss

    def flat(self) -> dict[str, float]:
        """Give each number a key of its own, such as "loss" or for a layer "max_loads/0"."""
        numbers: dict[str, float] = {}
        for key, value in self.model_dump(exclude_none=True).items():
            if isinstance(value, list):
                numbers |= {f"{key}/{layer}": one for layer, one in enumerate(value)}
            else:
                numbers[key] = value
        return numbers

    def line(self) -> str:
        return self.model_dump_json(exclude_none=True) + "\n"


class Divergence(BaseModel):
    """The step at which a run stopped, because its loss or its gradient was not finite."""

    format: FormatNumber = 1
    step: int
    cause: str


def read_metrics(path: Path) -> Iterator[StepMetrics]:
    """Read the rows, skipping a last line that a running or killed trainer has not finished."""
    with reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            if line.isspace() or not line.endswith(("\n", "}")):
                continue
            with reading(f"{path}, line {number}"):
                row = StepMetrics.model_validate_json(line)
            yield row

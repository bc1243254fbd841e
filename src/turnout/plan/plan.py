"""`Plan`: the result of `estimate`, and its JSON file."""

from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, computed_field, model_validator

from turnout._files import write_text
from turnout._folder import Folder
from turnout._output import writable_folder
from turnout._validation import formats_up_to, is_own_json, read_json
from turnout._version import __version__
from turnout.plan.decoding import Decoding, Intensity
from turnout.plan.load import Load
from turnout.plan.memory import Cache, Training, Weights
from turnout.plan.needs import Needs
from turnout.plan.scenario import Scenario, unquantized_format_for
from turnout.plan.shape import Shape
from turnout.plan.steps import Step
from turnout.plan.traffic import AllToAll
from turnout.plan.verdict import verdict

_FORMAT = 2


class Plan(BaseModel, frozen=True):
    """A model's estimated costs. What is unknown is None or empty. Layer figures are for the commonest kind.

    Attributes:
        memory: what the scenario needs. `weights`, `training` and `caches` compare alternatives.
        advice: if it does not fit, what would.
        loads: by "formula" and "simulated" for random routing. With a record also "measured", and
            "placed" with the experts moved between the devices.
        tokens_per_pass: the tokens that a pass of speculative decoding yields, by the number of drafts.
        step: one step in the scenario. `scaling` has it among the steps on 1 to 4,096 devices.
    """

    format: Annotated[int, formats_up_to(_FORMAT)] = _FORMAT
    version: str = __version__
    model: Shape
    scenario: Scenario
    weights: dict[str, Weights]
    training: dict[str, Training]
    caches: dict[str, Cache]
    loads: dict[str, Load] = {}
    intensity: Intensity | None = None
    decoding: list[Decoding] = []
    tokens_per_pass: dict[int, float]
    all_to_all: dict[str, AllToAll] = {}
    step: Step | None
    scaling: list[Step]
    memory: Needs | None = None
    advice: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, saved: Any) -> Any:
        """Migrate format 1, which has a step's memory only as one total, without activations."""
        if not isinstance(saved, dict) or saved.get("format") != 1:
            return saved
        with suppress(
            AttributeError, KeyError, TypeError
        ):  # validation names what is wrong with a damaged file
            saved["model"].setdefault("dtype", unquantized_format_for(saved["scenario"]["weight_format"]))
            for step in filter(None, [saved["step"], *saved["scaling"]]):
                step.setdefault("needed_bytes", step["device_bytes"])
            if step := saved["step"]:
                saved.setdefault("memory", {"device": {"total": step["needed_bytes"]}, "fits": step["fits"]})
        return saved

    @computed_field
    @property
    def verdict(self) -> str:
        """Whether it fits, how fast it is and what bounds its step, in a few sentences."""
        return verdict(self.scenario, self.memory, self.step, self.scaling)

    @computed_field
    @property
    def total_parameters(self) -> int | None:
        return self.model.total_parameters

    @computed_field
    @property
    def active_parameters(self) -> int | None:
        return self.model.active_parameters

    @computed_field
    @property
    def always_on_parameters(self) -> int | None:
        """The parameters outside the routed experts, which every token uses however sparse the routing."""
        return self.model.always_on_parameters

    @computed_field
    @property
    def routing_ratio(self) -> float | None:
        return self.model.layers[0].ratio if self.model.layers else None

    @computed_field
    @property
    def straggler_expert(self) -> float | None:
        """The busiest expert's count over the mean: from the record if there is one, or else simulated."""
        return self._load.straggler_expert if self._load else None

    @computed_field
    @property
    def straggler_device(self) -> float | None:
        return self._load.straggler_device if self._load else None

    @property
    def _load(self) -> Load | None:
        return self.loads.get("measured") or self.loads.get("simulated")

    def save(self, path: str | PathLike[str]) -> None:
        write_text(Path(path), self.model_copy(update={"format": _FORMAT}).model_dump_json(indent=1) + "\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        return read_json(cls, path)


def check_free_for_plan(folder: Folder) -> None:
    """Raise if saving a plan in `folder` would overwrite anything but an earlier plan."""
    writable_folder(folder.path)
    found = [file for file in (folder.plan, folder.report) if file.exists()]
    if found and not is_own_json(Plan, folder.plan):
        problem = f"{folder.path} is not a plan, but holds {found[0].name}"
        raise FileExistsError(f"{problem}: move it, or pass another --out")

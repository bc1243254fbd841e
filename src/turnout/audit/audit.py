"""`Audit`: a routing record, its source and a sample of routed tokens, saved together in a folder."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

from turnout._files import as_utf8, write_text
from turnout._folder import Folder
from turnout._output import writable_folder
from turnout._validation import formats_up_to, is_own_json, read_json
from turnout.audit.pruning import Pruning
from turnout.audit.sample import Sample
from turnout.record.judgement import Judgement
from turnout.record.record import Record


class OwnLoss(BaseModel):
    """The load-balancing loss that a model reports, before its coefficient, and its value at even load."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    value: float
    even: float


class Source(BaseModel):
    """The model or router log that an audit measured.

    Attributes:
        name: the model or the log, as it was given.
        values: what a log's numbers were read as.
        exact_ties: how many of a log's rows tied for the last top-k place, which the lower expert won.
        cut_domains: the domains of which only the start was read.
        pruning: what could go. None for a log, which has no gates, and in format 1.
    """

    format: Annotated[int, formats_up_to(2)] = 2
    name: Annotated[str, BeforeValidator(lambda name: as_utf8(name) if isinstance(name, str) else name)]
    values: str | None = None
    exact_ties: int = 0
    dtype: str | None = None
    context: int | None = None
    cut_domains: list[str] = []
    own_loss: OwnLoss | None = None
    pruning: Pruning | None = None


@dataclass(frozen=True)
class Audit:
    source: Source
    record: Record
    sample: Sample | None = None

    @cached_property
    def judgement(self) -> Judgement:
        return self.record.judge()

    def save(self, folder: Folder) -> None:
        """Write the audit. An earlier one is deleted first, so that the files of the two never mix."""
        with folder.locked():
            check_free_for_audit(folder)
            for file in (folder.report, folder.sample, folder.record):
                file.unlink(missing_ok=True)
            summary = json.loads(self.source.model_dump_json()) | self.judgement.as_json()
            write_text(folder.audit, json.dumps(summary) + "\n")
            if self.sample:
                self.sample.save(folder.sample)
            self.record.save(folder.record)

    @classmethod
    def load(cls, folder: Folder) -> "Audit":
        source, record = read_json(Source, folder.audit), Record.load(folder.record)
        return cls(source, record, Sample.load(folder.sample, record) if folder.sample.exists() else None)


def check_free_for_audit(folder: Folder) -> None:
    writable_folder(folder.path)
    if folder.checkpoint.exists():
        raise FileExistsError(f"{folder.path} holds a run, whose record would be lost: pass another --out")
    found = [file for file in (*folder.audit_files, folder.metrics) if file.exists()]
    if found and not is_own_json(Source, folder.audit):
        raise FileExistsError(
            f"{folder.path} is not an audit, but holds {found[0].name}: move it, or pass another --out"
        )

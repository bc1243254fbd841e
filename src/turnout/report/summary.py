"""Summarising the folder of a run or an audit, for the terminal and as JSON."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from turnout._folder import Folder
from turnout.audit.audit import Audit
from turnout.record.judgement import Judgement
from turnout.record.record import Record
from turnout.report.audits import show_audit
from turnout.report.history import History
from turnout.report.printing import plain_console, printable
from turnout.report.terminal import convention_rows, load_table, rank_table, show_judgement
from turnout.train.metrics import read_metrics


@dataclass(frozen=True)
class Summary:
    """A folder's results. A run has no record until it validates, and a bare record has no history."""

    folder: Folder
    history: History | None
    record: Record | None
    audit: Audit | None = None

    @classmethod
    def read(cls, folder: Folder) -> "Summary":
        if folder.audit in folder.written():
            return cls.of_audit(folder, Audit.load(folder))
        history = History.of(read_metrics(folder.metrics)) if folder.metrics.exists() else None
        record = Record.load(folder.record) if folder.record.exists() else None
        if history is None and record is None:
            raise FileNotFoundError(
                f"there is nothing to report in {folder.path}: "
                f"it has no {folder.record.name} and no steps in {folder.metrics.name}"
            )
        return cls(folder, history, record)

    @classmethod
    def of_audit(cls, folder: Folder, audit: Audit) -> "Summary":
        return cls(folder, None, audit.record, audit)

    @cached_property
    def judgement(self) -> Judgement:
        return self.audit.judgement if self.audit else (self.record or Record(layers=[])).judge()

    def as_json(self) -> dict[str, Any]:
        fields = {"step", "loss", "val_loss", "final_val_loss", "final_val_bits_per_byte", "seconds"}
        last = self.history.last.model_dump(include=fields) if self.history else {}
        record = self.record.model_dump(mode="json") if self.record else None
        judgement = self.judgement.as_json() if self.record else {}
        if self.record:
            judgement["conventions"] = [row._asdict() for row in convention_rows(self.record)]
        return last | judgement | {"report": str(self.folder.report.resolve()), "record": record}

    def show(self) -> None:
        if self.audit:
            show_audit(self.audit, self.folder)
            return
        console = plain_console()
        if self.record and self.record.layers:
            tokens = "validation tokens" if self.history else "tokens"
            when = "" if self.record.step is None else f" after step {self.record.step:,}"
            console.print(f"\nWhere {self.record.layers[0].tokens:,} {tokens} went{when}:\n")
            console.print(load_table(self.record))
            console.print()
            if (ranks := rank_table(self.record)).row_count:
                console.print(ranks)
                console.print()
            show_judgement(console, self.record, self.judgement)
            console.print()
        if self.history:
            last = self.history.last
            validation = last.val_loss if last.final_val_loss is None else last.final_val_loss
            label, loss = ("loss", last.loss) if validation is None else ("validation loss", validation)
            bits = last.final_val_bits_per_byte or last.val_bits_per_byte
            figures = f"{label} {loss:.4f} nats per token" + (f" ({bits:.3f} bits per byte)" if bits else "")
            print(f"Step {last.step:,}, after {last.seconds:,.0f} s: {figures}")
        print(f"Report: {printable(str(self.folder.report.resolve()))}")

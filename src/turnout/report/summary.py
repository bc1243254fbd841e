"""Summarising the folder of a run or an audit, for the terminal and as JSON."""

import shlex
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
from turnout.report.run_status import RunStatus
from turnout.report.terminal import convention_rows, load_legend, load_table, rank_table, show_findings
from turnout.train.metrics import read_metrics


@dataclass(frozen=True)
class Summary:
    """A folder's results. A run has no record until it validates, and a bare record has no run."""

    folder: Folder
    run: RunStatus | None
    record: Record | None
    audit: Audit | None = None

    @classmethod
    def read(cls, folder: Folder) -> "Summary":
        if folder.audit in folder.written():
            return cls.of_audit(folder, Audit.load(folder))
        history = History.of(read_metrics(folder.metrics)) if folder.metrics.exists() else None
        record = Record.load(folder.record) if folder.record.exists() else None
        if (run := RunStatus.read(folder, history)) is None and record is None:
            raise FileNotFoundError(
                f"there is nothing to report in {folder.path}: "
                f"it has no {folder.record.name} and no steps in {folder.metrics.name}"
            )
        return cls(folder, run, record)

    @classmethod
    def of_audit(cls, folder: Folder, audit: Audit) -> "Summary":
        return cls(folder, None, audit.record, audit)

    @property
    def history(self) -> History | None:
        return self.run.history if self.run else None

    @cached_property
    def judgement(self) -> Judgement:
        return self.audit.judgement if self.audit else (self.record or Record(layers=[])).judge()

    def as_json(self) -> dict[str, Any]:
        fields = {"step", "loss", "val_loss", "final_val_loss", "final_val_bits_per_byte", "seconds"}
        last = self.history.last.model_dump(include=fields) if self.history else {}
        last |= {"status": self.run.state} if self.run else {}
        record = self.record.model_dump(mode="json") if self.record else None
        judgement = self.judgement.as_json() if self.record else {}
        if self.record:
            judgement["conventions"] = [row._asdict() for row in convention_rows(self.record)]
        return last | judgement | {"report": str(self.folder.report.resolve()), "record": record}

    @property
    def _has_warnings(self) -> bool:
        return any(finding.reaches("warning") for finding in self.judgement.findings)

    def opening(self) -> list[str]:
        """Write the paragraphs that the report opens with: how training went, and how the routing stands."""
        paragraphs = [" ".join(self.run.sentences())] if self.run else []
        if self.record and self.record.layers:
            verdict, step = self.judgement.verdict, self.record.step
            if self.run and self.run.state != "finished" and step is not None:
                verdict = f"At step {step:,}, {verdict[0].lower()}{verdict[1:]}"
            if self.run and self.run.has_no_balancing and self._has_warnings:
                verdict += " Balancing is off in this run: train with --balancer loss or --balancer bias."
            paragraphs.append(verdict)
        return paragraphs

    def show(self) -> None:
        if self.audit:
            show_audit(self.audit, self.folder)
            return
        console = plain_console()
        console.print(*map(printable, self.opening()), sep="\n", end="\n\n", style="bold")
        if self.record and self.record.layers:
            if not (self.run and self.run.state == "diverged"):  # its findings would follow from that
                show_findings(console, self.record, self.judgement, is_run=bool(self.run))
            tokens = "validation tokens" if self.history else "tokens"
            when = "" if self.record.step is None else f" after step {self.record.step:,}"
            heading = (
                f"Where {self.record.layers[0].tokens:,} {tokens} went{when}. {load_legend(self.record)}"
            )
            console.print(heading, "", load_table(self.record), "", sep="\n")
            if (ranks := rank_table(self.record)).row_count:
                console.print(ranks, "", sep="\n")
        if self.run and self.run.state == "finished":
            print(f'Try it: turnout generate {printable(shlex.quote(str(self.folder.path)))} "The "')
        print(f"Report: {printable(str(self.folder.report.resolve()))}")

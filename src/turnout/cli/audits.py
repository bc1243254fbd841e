"""What `audit`, `score` and `compare` have in common."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from turnout.cli.options import FINDINGS_STATUS

if TYPE_CHECKING:
    from turnout.audit.audit import Audit
    from turnout.record.finding import Level
    from turnout.saved.models import Loading


def check_out(out: Path | None) -> None:
    """Before the work, and not after it."""
    from turnout._folder import Folder
    from turnout.audit.audit import check_free_for_audit

    if out is not None:
        check_free_for_audit(Folder(out))


def audit_models(
    names: list[str], texts: list[Path] | None, loading: "Loading", max_tokens: int, context: int | None
) -> list["Audit"]:
    """All are opened before the first runs, and one at a time is in memory."""
    from turnout.audit.measure import audit_model
    from turnout.cli.progress import progress_bar
    from turnout.data.text import find_domains
    from turnout.loading import open_model

    domains = find_domains(texts or [])
    models = [open_model(name, replace(loading, needs_head=False)) for name in names]
    for saved in models:
        saved.check_sparse()
    context = context or min(saved.usual_context for saved in models)
    with progress_bar() as progress:
        task = progress.add_task("tokens,", total=None)

        def show(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        return [
            audit_model(saved, domains, max_tokens=max_tokens, context=context, on_progress=show)
            for saved in models
        ]


def conclude(audit: "Audit", out: Path | None, fail_on: "Level | None", as_json: bool) -> None:
    from turnout._folder import Folder
    from turnout.report.audits import audit_json, show_audit

    folder = None if out is None else Folder(out)
    if folder:
        from turnout.report.page import write_report

        audit.save(folder)
        write_report(folder, audit)
    if as_json:
        print(json.dumps(audit_json(audit, folder)))
    else:
        show_audit(audit, folder)
    if fail_on and any(finding.reaches(fail_on) for finding in audit.judgement.findings):
        raise typer.Exit(FINDINGS_STATUS)

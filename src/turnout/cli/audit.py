"""`turnout audit`, and the steps that `score` and `compare` share with it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from turnout.cli import options

if TYPE_CHECKING:
    from turnout.audit.audit import Audit
    from turnout.record.finding import Level
    from turnout.saved.models import Loading


def audit(
    model: options.Model,
    texts: options.Texts = None,
    max_tokens: options.MaxTokens = options.DEFAULT_TOKENS,
    context: options.Context = None,
    out: options.Out = None,
    fail_on: options.FailOn = None,
    text_field: options.TextField = None,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    offload: options.Offload = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Check a trained model's load balance on some text, and see which experts could be pruned."""
    check_out(out)

    from turnout.saved.models import Loading

    loading = Loading(device, dtype, device_map, trust_remote_code, offload)
    arguments = [f"./{text}" if str(text).startswith("-") else str(text) for text in texts or []]
    arguments += ["--text-field", text_field] if text_field else []
    (result,) = audit_models([model], texts, text_field, loading, max_tokens, context, arguments)
    conclude(result, out, fail_on, as_json)


def check_out(out: Path | None) -> None:
    """Check that an audit may be saved in `out`, so that a refusal comes before the work."""
    from turnout._folder import Folder
    from turnout.audit.audit import check_free_for_audit

    if out is not None:
        check_free_for_audit(Folder(out))


def audit_models(
    names: list[str],
    texts: list[Path] | None,
    text_field: str | None,
    loading: "Loading",
    max_tokens: int,
    context: int | None,
    text_arguments: list[str] | None = None,
) -> list["Audit"]:
    """Audit each model. All are checked before the first runs, and only one is in memory at a time."""
    from turnout.audit.measure import audit_model
    from turnout.cli.progress import progress_bar
    from turnout.data.text import check_field, find_domains
    from turnout.loading import open_model

    check_field(texts or [], text_field)
    domains = find_domains(texts or [], text_field)
    models = [open_model(name, replace(loading, needs_head=False)) for name in names]
    for saved in models:
        saved.check_sparse()
    context = context or min(saved.usual_context for saved in models)
    with progress_bar() as progress:
        task = progress.add_task("tokens,", total=None)

        def show(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        sizes = {"max_tokens": max_tokens, "context": context}
        return [
            audit_model(saved, domains, **sizes, text_arguments=text_arguments, on_progress=show)
            for saved in models
        ]


def conclude(result: "Audit", out: Path | None, fail_on: "Level | None", as_json: bool) -> None:
    from turnout._folder import Folder
    from turnout.report.audits import audit_json, show_audit

    folder = None if out is None else Folder(out)
    if folder:
        from turnout.report.page import write_report

        result.save(folder)
        write_report(folder, result)
    if as_json:
        print(json.dumps(audit_json(result, folder)))
    else:
        show_audit(result, folder)
    if fail_on and any(finding.reaches(fail_on) for finding in result.judgement.findings):
        raise typer.Exit(options.FINDINGS_STATUS)

"""`turnout compare`."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnout.cli import options
from turnout.cli.audit import audit_models


def compare(
    a: Annotated[str, Argument(metavar="A", help="A training run, a record's file or folder, or a model.")],
    b: Annotated[str, Argument(metavar="B", help="Another of the same kind.")],
    texts: Annotated[
        list[Path] | None,
        Argument(metavar="[RUN | TEXT]...", help="More runs, or text to run two models on, as audit does."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="For runs: draw their losses and load on this page.")
    ] = None,
    max_tokens: options.MaxTokens = options.DEFAULT_TOKENS,
    context: options.Context = None,
    text_field: options.TextField = None,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Compare training runs' losses and settings, or the routing of two records or models."""
    from turnout._folder import Folder
    from turnout.audit.compare import compare_audits, saved_audits
    from turnout.report.comparisons import show_comparison

    paths = [Path(a), Path(b), *(texts or [])]
    is_run = [Folder(path).checkpoint.is_file() for path in paths]
    # Two checkpoints without their metrics are still two models, or two records.
    if all(is_run) and (out or texts or all(map(_has_validated, paths))):
        return _compare_runs(paths, out, as_json)
    if out or any(is_run[2:]):
        needing = "--out draws training runs" if out else "three or more must all be training runs"
        raise ValueError(f"{needing}, and {paths[is_run.index(False)]} is none")
    audits = None if texts else saved_audits(Path(a), Path(b))
    if audits is None:
        from turnout.saved.models import Loading

        loading = Loading(device, dtype, device_map, trust_remote_code)
        audits = audit_models([a, b], texts, text_field, loading, max_tokens, context)
    result = compare_audits(*audits)
    if as_json:
        for warning in result.warnings:
            warnings.warn(warning, stacklevel=1)
        print(result.model_dump_json(ensure_ascii=True))
    else:
        show_comparison(result, a, b)
    return None


def _has_validated(run: Path) -> bool:
    from turnout._folder import Folder
    from turnout.train.metrics import read_metrics

    file = Folder(run).metrics
    return file.exists() and any(row.val_loss is not None for row in read_metrics(file))


def _compare_runs(paths: list[Path], out: Path | None, as_json: bool) -> None:
    from turnout.audit.compare import compare_audits, saved_audits
    from turnout.report.comparisons import show_comparison
    from turnout.report.printing import printable
    from turnout.report.runs import RunComparison
    from turnout.report.runs_page import check_page_path, write_page

    if out:
        check_page_path(out)
    comparison, routing = RunComparison.read(paths), None
    if len(paths) == 2:
        with suppress(FileNotFoundError, ValueError):  # only runs with the same MoE layers have this part
            routing = (audits := saved_audits(*paths)) and compare_audits(*audits)
    if out:
        write_page(comparison, out)
    if as_json:
        for warning in routing.warnings if routing else ():
            warnings.warn(warning, stacklevel=1)
        of_routing = json.loads(routing.model_dump_json()) if routing else {}
        print(json.dumps(of_routing | comparison.as_json() | {"report": out and str(out.resolve())}))
        return
    comparison.show()
    if routing:
        print("\nRouting on the validation text, where S is the load-balancing loss:")
        show_comparison(routing, *map(str, paths))
    print(
        f"\nPage: {printable(str(out.resolve()))}"
        if out
        else "\nTo draw the curves, add --out comparison.html."
    )

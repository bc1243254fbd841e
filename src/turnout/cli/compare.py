"""`turnout compare`."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument

from turnout.cli import options
from turnout.cli.audit import audit_models


def compare(
    a: Annotated[
        str, Argument(metavar="A", help="A record's file, a folder that holds record.json, or a model.")
    ],
    b: Annotated[str, Argument(metavar="B", help="Another of the same kind.")],
    texts: Annotated[
        list[Path] | None, Argument(metavar="TEXT", help="Run both models on this text, as audit does.")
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
    """Say what changed between two records or models, and why the load-balancing loss moved."""
    from turnout.audit.compare import compare_audits, saved_audits
    from turnout.report.comparisons import show_comparison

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

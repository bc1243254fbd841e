"""`turnout report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from turnout.cli.options import Json


def report(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A folder with metrics.jsonl, record.json or both.")
    ],
    as_json: Json = False,
) -> None:
    """Draw report.html again from the saved files of a run or an audit. A run may still be going."""
    from turnout.report.page import write_report
    from turnout.train.folder import RunFolder

    summary = write_report(RunFolder(folder))
    if as_json:
        print(json.dumps(summary.as_json()))
    else:
        summary.show()

"""`turnout report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from turnout.cli.options import Json


def report(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="What train, finetune, audit, compress or plan wrote.")
    ],
    as_json: Json = False,
) -> None:
    """Regenerate report.html from a folder's files. It also works while a run is training."""
    from turnout._folder import Folder

    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    files = Folder(folder)
    if files.compression.exists():
        _report_compression(folder, as_json)
    elif files.finetuning.exists():
        from turnout.report.finetuning import report_finetuning

        report_finetuning(files, as_json)
    elif files.plan.exists() and not files.record.exists():
        _report_plan(files.plan, as_json)
    else:
        from turnout.report.page import write_report

        summary = write_report(files)
        if as_json:
            print(json.dumps(summary.as_json()))
        else:
            summary.show()


def _report_compression(folder: Path, as_json: bool) -> None:
    """Report on a compression. This is the only kind of report that imports torch."""
    from turnout.compress.outcome import Outcome
    from turnout.report.compressions import show_compression, write_compression_page

    outcome = Outcome.load(folder)
    write_compression_page(outcome, folder)
    show_compression(outcome, folder, as_json)


def _report_plan(file: Path, as_json: bool) -> None:
    from turnout.plan.plan import Plan
    from turnout.report.plan_page import write_plan_page
    from turnout.report.plans import show_plan

    plan = Plan.load(file)
    write_plan_page(plan, file.parent)
    show_plan(plan, file.parent, as_json)

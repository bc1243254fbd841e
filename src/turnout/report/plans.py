"""Choose the sections of a plan's report, and print them. The page shows the same ones."""

import json
import textwrap
from pathlib import Path

from turnout._folder import Folder
from turnout.plan.plan import Plan
from turnout.plan.scenario import ACCEPTANCE, DROP_RATE
from turnout.report.plan_details import details
from turnout.report.plan_summary import Section, introduction, summary
from turnout.report.printing import plain_console, printable, table

_WIDEST_TABLE = 80


def sections(plan: Plan) -> tuple[list[Section], list[Section]]:
    """Return the sections that answer what was asked, and the others, which are shown on request."""
    scenario, fits = plan.scenario, plan.memory and plan.memory.fits
    applies = {
        "advice": True,
        "memory": True,
        "step": scenario.has_real_speed and (fits is not False or scenario.devices > 1),
        "cache": not plan.memory and bool(plan.caches),
        "load": not plan.memory or "measured" in plan.loads or scenario.drop_rate != DROP_RATE,
        "capacity": scenario.drop_rate != DROP_RATE,
        "decoding": scenario.acceptance != ACCEPTANCE,
    }
    every = [*summary(plan), *details(plan)]
    return [one for one in every if applies.get(one.name)], [
        one for one in every if not applies.get(one.name)
    ]


def show_plan(plan: Plan, folder: Path | None, as_json: bool, *, with_details: bool = False) -> None:
    page = folder and str(Folder(folder).report.resolve())
    if as_json:
        print(json.dumps(plan.model_dump(mode="json") | {"report": page}))
        return
    console = plain_console()
    console.width = max(console.width, _WIDEST_TABLE)  # or rich would drop the labels
    console.print(plan.verdict, style="bold", soft_wrap=True)
    console.print("", *map(printable, introduction(plan)), sep="\n")
    shown, others = sections(plan)
    for section in shown + others * with_details:
        console.print(f"\n{section.title}", style="bold")
        for header, *rows in section.tables:
            drawn = table(*header)
            for row in rows:
                drawn.add_row(*row)
            console.print(drawn)
        for item in section.items:
            flags, _, meaning = item.partition(": ")
            lines = textwrap.wrap(meaning[:1].upper() + meaning[1:], console.width - 6)
            console.print(f"  {flags}", *lines, sep="\n      ", soft_wrap=True)
        if section.notes:
            console.print(*section.notes, style="dim")
    if not with_details:
        console.print(
            "\n--workload chooses between train, finetune, prefill and decode. With --details, "
            "`turnout plan` also compares formats, KV caches and device counts."
        )
    if page:
        print(f"\nReport: {printable(page)}")

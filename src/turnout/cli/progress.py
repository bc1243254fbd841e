"""Progress goes to standard error, so that standard output holds the result alone."""

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from turnout.report.terminal import plain_console


def progress_bar() -> Progress:
    """A task's description is its unit. The bar is drawn only on a terminal."""
    console = plain_console(stderr=True)
    return Progress(
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(compact=True),
        TextColumn("left"),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,  # drawing competes with the work for the interpreter
        disable=not console.is_interactive,
    )

"""The command line. Commands import inside their functions, so that `--help` does not wait for torch."""

from turnout.cli.app import main

__all__ = ["main"]

"""The arguments and options that several commands share, and a guard for their output."""

import os
from pathlib import Path
from typing import Annotated, TextIO

import typer

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A preset's name or a YAML path.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as learner.lr=1e-3.")
]
RunDir = Annotated[Path | None, typer.Option(help="The run's folder. Default: a new one in runs/.")]
Allowed = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="Let a run from someone else call its code. Repeatable."),
]

Inline = Annotated[bool, typer.Option("--inline", help="Step all roles in this process.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def keep_stdout() -> TextIO:
    """Returns a private handle to standard output, and sends all else to standard error.

    So what environments print, from C too, cannot get into a command's own output.
    """
    kept = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    return kept

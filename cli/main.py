"""The `qtroupe` command. Each command imports what it needs, so that help and errors are quick."""

import contextlib
import faulthandler
import io
import sys
from typing import Annotated

from typer import Context, Exit, Option, Typer

from ..core.errors import ConfigError, RunError
from ..processes.interrupts import Interrupts
from ..processes.machine import start_with_one_thread
from ..processes.own_process import exit_despite_threads, own_process
from ..processes.user_code import take_arguments
from . import cluster, configs, games, results, training

app = Typer(
    help="Train Ape-X, R2D2, PPO or your own algorithm with actor, replay and learner processes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (training, configs, results, games, cluster):
    app.add_typer(_module.commands)


@app.callback(invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
def _options(
    context: Context,
    version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"qtroupe {metadata.version('qtroupe')}")
        raise Exit
    if not context.invoked_subcommand:
        context.fail("Missing command.")


def main() -> None:
    """Exit status: 0 finished, 1 the run failed, 2 bad usage or config, 130 interrupted."""
    start_with_one_thread()
    own_process()
    faulthandler.enable(2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a user's letters
    status, interrupts = 0, Interrupts()
    try:
        # So that every command tidies up after SIGTERM and SIGHUP, as it does after Ctrl-C.
        with interrupts, interrupts.at_once():
            try:
                app(take_arguments(), prog_name="qtroupe")
            finally:
                if interrupts.caught:
                    interrupts.ignore_for_good()
    except (ConfigError, RunError) as error:
        status = 2 if isinstance(error, ConfigError) else 1
        with contextlib.suppress(OSError):  # the terminal may have closed
            print(f"error: {error}", file=sys.stderr)
    except SystemExit as end:
        if not isinstance(status := end.code or 0, int):
            raise
    exit_despite_threads(status)
    sys.exit(status)

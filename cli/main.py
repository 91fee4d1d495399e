"""The `qtroupe` command. Each command imports what it needs, so that help and errors are quick."""

import contextlib
import faulthandler
import io
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import ConfigError, RunError
from ..launch.forks import open_forks
from ..processes.interrupts import Interrupts
from ..processes.machine import start_with_one_thread
from ..processes.own_process import exit_despite_threads, gc_paused, own_process
from ..processes.user_code import take_arguments
from . import result_commands
from .arguments import Allowed, AsJson, ConfigName, Inline, Overrides, RunDir, keep_stdout
from .formatting import aligned, format_check, format_profile, format_status

if TYPE_CHECKING:
    from ..tracking.run_folder import RunFolder

app = typer.Typer(
    help="Train Ape-X, R2D2 or your own algorithm with actor, replay and learner processes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(result_commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"qtroupe {version('qtroupe')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    config: ConfigName,
    overrides: Overrides = None,
    run_dir: RunDir = None,
    inline: Inline = False,
) -> None:
    """Train on this machine, with a process for each role."""
    with open_forks(start=not inline):
        with gc_paused():
            from ..launch import training

        training.train(config, overrides or [], run_dir=run_dir, inline=inline)


@app.command()
def resume(
    run_dir: Annotated[Path, typer.Argument(help="A run folder.")],
    overrides: Overrides = None,
    inline: Inline = False,
    allow: Allowed = None,
) -> None:
    """Go on with a run from its checkpoint and replay snapshot."""
    with open_forks(start=not inline):
        from ..launch import training

        training.resume(run_dir, overrides or [], inline=inline, allow=allow or [])


@app.command("carry-on", hidden=True)
def carry_on(config: Path, run_dir: Path, inline: Inline = False) -> None:
    """One run of a sweep."""
    from ..launch import training
    from ..tracking.resumption import open_place
    from ..tracking.run_folder import RunFolder

    folder = RunFolder(run_dir)
    training.carry_on(open_place(config, [], folder)[0], folder, inline)


@app.command()
def sweep(
    config: ConfigName,
    sweep_dir: Annotated[Path, typer.Option(help="Holds a folder for each run.")],
    overrides: Overrides = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. Repeatable.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs for each point of the grid.")] = 1,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Runs at once. Default: all that fit.")
    ] = None,
    inline: Inline = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs as a job array.")] = False,
    sbatch: Annotated[
        list[str] | None, typer.Option(help="As in --sbatch=--time=60. Repeatable.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the runs, but start none.")
    ] = False,
    allow: Allowed = None,
) -> None:
    """Train each seed and point of a grid. The same command goes on where a sweep stopped."""
    from ..launch.slurm.array import submit_array
    from ..launch.slurm.submit import check_sbatch
    from ..launch.sweep.runner import run_trials
    from ..launch.sweep.sweep import plan_sweep, prepare, taking_over

    if sbatch and not slurm:
        raise ConfigError("--sbatch: needs --slurm")
    check_sbatch(sbatch or [], dry_run or not slurm)
    planned = plan_sweep(config, overrides or [], grid or [], seeds, sweep_dir, allow or [])
    bytes_each = prepare(planned, inline)
    folders = [trial.folder for trial in planned]
    if not (trials := [trial for trial in planned if not trial.is_finished]):
        print("every run has finished")
        _print_groups(folders)
    elif dry_run and not slurm:
        print(*(trial.name for trial in trials), sep="\n")
    else:
        with taking_over(trials):
            if slurm:
                submit_array(trials, inline, jobs, sbatch or [], dry_run)
                return
            try:
                run_trials(trials, inline, jobs, bytes_each)
            except RunError:
                _print_groups(folders)
                raise
        _print_groups(folders)


def _print_groups(folders: list["RunFolder"]) -> None:
    from ..launch.progress import outliving_the_reader
    from ..tools.report.curves import group_runs, read_runs
    from ..tools.report.table import METHOD, group_table

    if paths := [folder.path for folder in folders if folder.holds_run()]:
        table = group_table(group_runs(read_runs(paths)))
        with outliving_the_reader():
            print("", *aligned(table), METHOD, sep="\n", flush=True)


@app.command()
def presets() -> None:
    """List the presets."""
    from ..configs.loading import describe_presets

    for name, text in describe_presets().items():
        print(f"{name:24}{text}")


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="The config to write, such as my.yaml.")],
    overrides: Overrides = None,
    preset: Annotated[str | None, typer.Option(help="Start from this preset or file.")] = None,
) -> None:
    """Write a config with every key and its meaning, and a JSON Schema for editors."""
    from ..tools.outputs import check_output
    from ..tools.scaffold import SCHEMA, write_config

    write_config(check_output("FILE", file, ".yaml", ".yml"), preset, overrides or [])
    print(f"wrote {file} and {SCHEMA}. Try it with `qtroupe check {file}`.")


@app.command()
def check(config: ConfigName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Try the environment and one update, and show spaces, network, memory and likely mistakes."""
    from ..tools import check

    output = keep_stdout()
    report = check.check(config, overrides or [])
    print(json.dumps(report) if as_json else format_check(report), file=output, flush=True)


@app.command()
def profile(
    config: ConfigName,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="How long to measure, once it trains.")] = 10.0,
    as_json: AsJson = False,
) -> None:
    """Run briefly, show where each role's time goes, and suggest what would speed it up."""
    from ..tools import profile

    output = keep_stdout()
    report = profile.profile(config, overrides or [], seconds)
    print(json.dumps(report) if as_json else format_profile(report), file=output, flush=True)


@app.command()
def status(
    target: Annotated[str, typer.Argument(metavar="RUN_DIR|ADDRESS")],
    key_file: Annotated[str | None, typer.Option(help="The run's keys, for an address.")] = None,
    check: Annotated[
        str | None, typer.Option(metavar="ROLE", help="Fail unless this host's ROLE is ready.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's roles, rates, lag, restarts and bottleneck."""
    from ..tools.status import check_health, fetch_status

    report = fetch_status(target, key_file)
    print(json.dumps(report) if as_json else format_status(report))
    if check:
        check_health(report, check)


@app.command()
def keygen(file: Annotated[Path, typer.Argument()] = Path("qtroupe.key")) -> None:
    """Make the key file that all roles of a cluster share."""
    from ..protocol.keys import hide_from_git, write_keys

    write_keys(file)
    hide_from_git(file)
    print(f"wrote {file}. Copy it to each host, and set cluster.key_file to its path.")


def _for_sbatch(description: str) -> Any:
    return typer.Option(help=f"For sbatch: {description}.")


@app.command()
def slurm(
    config: ConfigName,
    overrides: Overrides = None,
    run_dir: RunDir = None,
    partition: Annotated[str | None, _for_sbatch("the partition")] = None,
    account: Annotated[str | None, _for_sbatch("the account to charge")] = None,
    time: Annotated[str | None, _for_sbatch("the time limit between requeues")] = None,
    nodes: Annotated[str | None, _for_sbatch("how many nodes")] = None,
    gpus_per_node: Annotated[str | None, _for_sbatch("GPUs on each node, for learners")] = None,
    cpus_per_task: Annotated[str | None, _for_sbatch("CPUs for each role")] = None,
    job_name: Annotated[str | None, _for_sbatch("the job's name")] = None,
    sbatch: Annotated[
        list[str] | None, _for_sbatch("any other option, as in --sbatch=--mem=32G. Repeatable")
    ] = None,
    save_seconds: Annotated[
        int, typer.Option(min=1, max=65535, help="Save this long before the time limit.")
    ] = 120,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Write the job, but do not submit it.")
    ] = False,
    allow: Allowed = None,
) -> None:
    """Submit a run as a Slurm job, which saves and requeues at pre-emption or its time limit."""
    from ..launch.slurm.submit import submit

    named = {
        "partition": partition,
        "account": account,
        "time": time,
        "nodes": nodes,
        "gpus-per-node": gpus_per_node,
        "cpus-per-task": cpus_per_task,
        "job-name": job_name,
    }
    options = [f"--{name}={value}" for name, value in named.items() if value is not None]
    options += sbatch or []
    submit(config, overrides or [], run_dir, options, save_seconds, dry_run, allow or [])


@app.command()
def coordinator(
    config: ConfigName, overrides: Overrides = None, run_dir: RunDir = None, allow: Allowed = None
) -> None:
    """Own a run whose other roles are started one by one, and meet at cluster.coordinator."""
    with open_forks():
        from ..launch.training import coordinate

        coordinate(config, overrides or [], run_dir, allow or [])


def _add_role(role: Any, description: str) -> None:
    @app.command(role, help=description)
    def command(
        config: ConfigName,
        overrides: Overrides = None,
        run_dir: Annotated[
            Path | None, typer.Option(help="A folder for this role's log and state.")
        ] = None,
        index: Annotated[
            int | None, typer.Option(min=0, help="Its slot. Default: a free one.")
        ] = None,
        lifeline: Annotated[int | None, typer.Option(hidden=True)] = None,
        pulse: Annotated[int | None, typer.Option(hidden=True)] = None,
    ) -> None:
        with gc_paused():
            from ..configs.import_paths import find_user_modules
            from ..launch.role_process import role_settings, run_role
            from ..tracking.run_folder import RunFolder

        find_user_modules()
        folder = RunFolder(run_dir) if run_dir else None
        settings, own = role_settings(config, overrides or [], folder, lifeline is not None)
        run_role(role, settings, folder, index, lifeline, pulse, own)


_add_role("replay", "Run the replay server of a coordinator's run.")
_add_role("learner", "Run the learner of a coordinator's run.")
_add_role("relay", "Run a relay of the weights, for a run with many actors.")
_add_role("inference", "Run an inference server of a run with actors.inference=remote.")
_add_role("actor", "Run one actor of a coordinator's run.")
_add_role("evaluator", "Run the evaluator of a coordinator's run.")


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

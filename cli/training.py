"""Commands that train on this machine."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ..core.errors import ConfigError, RunError
from ..launch.forks import open_forks
from ..processes.own_process import gc_paused
from .arguments import Allowed, ConfigName, DryRun, Inline, Overrides, RunDir, Sbatch

commands = Typer()


@commands.command()
def train(
    config: ConfigName, overrides: Overrides = [], run_dir: RunDir = None, inline: Inline = False
) -> None:
    """Train on this machine, with a process for each role."""
    with open_forks(start=not inline):
        with gc_paused():
            from ..launch import training

        training.train(config, overrides, run_dir=run_dir, inline=inline)


@commands.command()
def resume(
    run_dir: Annotated[Path, Argument(help="A run folder.")],
    overrides: Overrides = [],
    inline: Inline = False,
    allow: Allowed = [],
) -> None:
    """Go on with a run from its checkpoint and replay snapshot."""
    with open_forks(start=not inline):
        from ..launch import training

        training.resume(run_dir, overrides, inline=inline, allow=allow)


@commands.command("carry-on", hidden=True)
def carry_on(config: Path, run_dir: Path, inline: Inline = False) -> None:
    """One run of a sweep."""
    from ..launch import training
    from ..tracking.resumption import open_place
    from ..tracking.run_folder import RunFolder

    folder = RunFolder(run_dir)
    training.carry_on(open_place(config, [], folder)[0], folder, inline)


@commands.command()
def sweep(
    config: ConfigName,
    sweep_dir: Annotated[Path, Option(help="Holds a folder for each run.")],
    overrides: Overrides = [],
    grid: Annotated[list[str], Option(metavar="KEY=A,B", help="Values to try. Repeatable.")] = [],
    variant: Annotated[
        list[str], Option(metavar="LABEL={…}", help="Settings to compare. Repeatable.")
    ] = [],
    variants: Annotated[Path | None, Option(help="A YAML file of settings by label.")] = None,
    task: Annotated[
        list[str], Option(metavar="NAME={…}", help="An environment's settings. Repeatable.")
    ] = [],
    tasks: Annotated[Path | None, Option(help="A YAML file of settings by name.")] = None,
    seeds: Annotated[int, Option(min=1, help="Runs for each combination.")] = 1,
    jobs: Annotated[int | None, Option(min=1, help="Runs at once. Default: all that fit.")] = None,
    inline: Inline = False,
    slurm: Annotated[bool, Option("--slurm", help="Submit the runs as a job array.")] = False,
    sbatch: Sbatch = [],
    dry_run: DryRun = False,
    allow: Allowed = [],
) -> None:
    """Train each task, variant, point of a grid and seed. The same command goes on with them."""
    from ..launch.progress import outliving_the_reader
    from ..launch.slurm.submit import check_sbatch, submit_array
    from ..launch.sweep import plan_sweep, prepare, read_list, run_trials, taking_over
    from ..tools.report.tables import format_groups

    def print_groups() -> None:
        if paths := [trial.folder.path for trial in planned if trial.folder.holds_run()]:
            with outliving_the_reader():
                print(format_groups(paths), flush=True)

    if sbatch and not slurm:
        raise ConfigError("--sbatch: needs --slurm")
    check_sbatch(sbatch, dry_run or not slurm)
    lists = read_list("task", tasks, task), read_list("variant", variants, variant)
    planned = plan_sweep(config, overrides, grid, seeds, sweep_dir, allow, *lists)
    bytes_each = prepare(planned, inline)
    if not (trials := [trial for trial in planned if not trial.is_finished]):
        print("every run has finished")
        print_groups()
    elif slurm:
        with taking_over(trials):
            submit_array(trials, inline, jobs, sbatch, dry_run)
    elif dry_run:
        print(*(trial.name for trial in trials), sep="\n")
    else:
        with taking_over(trials):
            try:
                run_trials(trials, inline, jobs, bytes_each)
            except RunError:
                print_groups()
                raise
        print_groups()

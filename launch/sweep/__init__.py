"""Sweeps: a run for each task, variant, point of a grid and seed."""

from pathlib import Path

from ...configs.loading import Overrides, Source
from ..trust import Allow
from .local import run_trials
from .planning import plan_sweep, prepare
from .points import Grid, Listed, read_list
from .runs import JOB_ID, SweepRun, cpus_of, run_command, taking_over

__all__ = [
    "JOB_ID",
    "SweepRun",
    "cpus_of",
    "plan_sweep",
    "prepare",
    "read_list",
    "run_command",
    "run_trials",
    "sweep",
    "taking_over",
]


def sweep(
    config: Source,
    overrides: Overrides = (),
    *,
    sweep_dir: str | Path,
    tasks: Listed | None = None,
    variants: Listed | None = None,
    grid: Grid = (),
    seeds: int = 1,
    jobs: int | None = None,
    inline: bool = False,
    allow: Allow = (),
) -> list[Path]:
    """Trains what is left of a sweep on this machine, and returns the folders of all its runs.

    `tasks` and `variants` map labels to settings, or name a YAML file that does. Raises ConfigError
    before any run starts, or RunError after the last if some have failed.
    """
    lists = read_list("task", tasks), read_list("variant", variants)
    planned = plan_sweep(config, overrides, grid, seeds, Path(sweep_dir), allow, *lists)
    bytes_each = prepare(planned, inline)
    if runs := [run for run in planned if not run.is_finished]:
        with taking_over(runs):
            run_trials(runs, inline, jobs, bytes_each)
    return [run.folder.path for run in planned]

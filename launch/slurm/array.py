"""`qtroupe sweep --slurm`: a sweep's runs as job arrays, each run on one node."""

import shlex
from pathlib import Path

from ...configs.schema import Config
from ...core.errors import RunError
from ...processes.machine import GPU_LEARNER_CPUS
from ..sweep.sweep import JOB_ID, SweepRun, cpus_of, run_command, write_file
from .commands import DEFAULT_ARRAY_SIZE, call_sbatch, largest_array, sbatch_command
from .layout import learner_has_gpu
from .submit import sbatch_lines


def submit_array(
    trials: list[SweepRun], inline: bool, jobs: int | None, options: list[str], dry_run: bool
) -> None:
    """Submits as many arrays as the site's limit on their size makes necessary."""
    home, size = trials[0].home, DEFAULT_ARRAY_SIZE if dry_run else largest_array()

    def options_from(first: int) -> list[str]:
        return [
            "--job-name=qtroupe-sweep",
            f"--array=0-{min(size, len(trials) - first) - 1}" + (f"%{jobs}" if jobs else ""),
            f"--cpus-per-task={cpus}",
            "--requeue",
            "--signal=B:TERM@60",
            "--output=/dev/null",
            *options,
        ]

    cpus = max(_cpus(trial.config, inline, options) for trial in trials)
    script = home / "configs" / "array.sh"
    write_file(script, _script(trials, inline, options_from(0)))
    if dry_run:
        print("wrote the job. Submit it with:")
    submitted: list[str] = []
    for first in range(0, len(trials), size):
        # Slurm counts `--jobs` for each array, so they take turns.
        turn = [f"--dependency=afterany:{job}" for job in submitted[-1:] if jobs]
        command = sbatch_command([*options_from(first), *turn], script, str(first))
        if dry_run:
            print(shlex.join(command))
            continue
        try:
            submitted.append(call_sbatch(command))
        except RunError as error:
            if not submitted:
                raise
            raise RunError(
                f"{error}. Only the first {first} runs are queued, as job {','.join(submitted)}. "
                "Once they have ended, the same command submits the rest."
            ) from None
        write_file(script.with_name(JOB_ID), ",".join(submitted) + "\n")
    if submitted:
        print(f"submitted {len(trials)} runs as job {','.join(submitted)}. They are in {home}")


def _cpus(config: Config, inline: bool, options: list[str]) -> int:
    learner = config.learner
    extra = max(0, GPU_LEARNER_CPUS - (learner.threads or 1)) * learner_has_gpu(config, options)
    return cpus_of(config, inline) + learner.count * extra


def _script(trials: list[SweepRun], inline: bool, options: list[str]) -> str:
    """Its argument is the number of the array's first run."""
    lines = [
        *sbatch_lines(options),
        "number=$((${1:-0} + SLURM_ARRAY_TASK_ID))",
        f"set -- {shlex.join(trial.name for trial in trials)}",
        'shift "$number"',
        f"sweep={shlex.quote(str(trials[0].home))}",
        'exec >>"$sweep/configs/$1.log" 2>&1',
        f"cd {shlex.quote(str(Path.cwd()))} || exit 1",
        f'exec {shlex.join(run_command(inline))} "$sweep/configs/$1.yaml" "$sweep/$1"',
    ]
    return "\n".join(lines) + "\n"

"""Commands that run on several hosts."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Context, Option, Typer

from ..launch.forks import open_forks
from ..processes.own_process import gc_paused
from .arguments import Allowed, ConfigName, DryRun, Overrides, RunDir, Sbatch

_ROLES = {
    "replay": "Run the replay server of a coordinator's run.",
    "learner": "Run the learner of a coordinator's run.",
    "relay": "Run a relay of the weights, for a run with many actors.",
    "inference": "Run an inference server of a run with actors.inference=remote.",
    "actor": "Run one actor of a coordinator's run.",
    "evaluator": "Run the evaluator of a coordinator's run.",
}

commands = Typer()


@commands.command()
def keygen(file: Annotated[Path, Argument()] = Path("qtroupe.key")) -> None:
    """Make the key file that all roles of a cluster share."""
    from ..protocol.keys import hide_from_git, write_keys

    write_keys(file)
    hide_from_git(file)
    print(f"wrote {file}. Copy it to each host, and set cluster.key_file to its path.")


@commands.command()
def slurm(
    context: Context,
    config: ConfigName,
    overrides: Overrides = [],
    run_dir: RunDir = None,
    partition: Annotated[str | None, Option(help="The partition.")] = None,
    account: Annotated[str | None, Option(help="The account to charge.")] = None,
    time: Annotated[str | None, Option(help="The time limit between requeues.")] = None,
    nodes: Annotated[str | None, Option(help="How many nodes.")] = None,
    gpus_per_node: Annotated[str | None, Option(help="GPUs on each node, for learners.")] = None,
    cpus_per_task: Annotated[str | None, Option(help="CPUs for each role.")] = None,
    job_name: Annotated[str | None, Option(help="The job's name.")] = None,
    sbatch: Sbatch = [],
    save_seconds: Annotated[
        int, Option(min=1, max=65535, help="Save this long before the time limit.")
    ] = 120,
    dry_run: DryRun = False,
    allow: Allowed = [],
) -> None:
    """Submit a run as a Slurm job, which saves and requeues at pre-emption or its time limit."""
    from ..launch.slurm.submit import submit

    named = "partition", "account", "time", "nodes", "gpus_per_node", "cpus_per_task", "job_name"
    given = {name.replace("_", "-"): context.params[name] for name in named}
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    submit(config, overrides, run_dir, options + sbatch, save_seconds, dry_run, allow)


@commands.command()
def coordinator(
    config: ConfigName, overrides: Overrides = [], run_dir: RunDir = None, allow: Allowed = []
) -> None:
    """Own a run whose other roles are started one by one, and meet at cluster.coordinator."""
    with open_forks():
        from ..launch.training import coordinate

        coordinate(config, overrides, run_dir, allow)


def _run_role(
    context: Context,
    config: ConfigName,
    overrides: Overrides = [],
    run_dir: Annotated[Path | None, Option(help="A folder for its log and state.")] = None,
    index: Annotated[int | None, Option(min=0, help="Its slot. Default: a free one.")] = None,
) -> None:
    with gc_paused():
        from ..launch.role_process import run_by_hand

    run_by_hand(cast(Any, context.info_name), config, overrides, run_dir, index)


for _role, _description in _ROLES.items():
    commands.command(_role, help=_description)(_run_role)

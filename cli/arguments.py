"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A preset's name or a YAML path.")]
Overrides = Annotated[
    list[str], Argument(metavar="[KEY=VALUE]...", help="Such as learner.lr=1e-3.")
]
RunDir = Annotated[Path | None, Option(help="The run's folder. Default: a new one in runs/.")]
Allowed = Annotated[
    list[str],
    Option(metavar="MODULE", help="Let a run from someone else call its code. Repeatable."),
]
Inline = Annotated[bool, Option("--inline", help="Step all roles in this process.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Check and prepare, but start or submit nothing.")
]
Sbatch = Annotated[
    list[str], Option(metavar="OPTION", help="As in --sbatch=--mem=32G. Repeatable.")
]

Played = Annotated[Path, Argument(help="A run folder, or a policy file.")]
EnvOverrides = Annotated[
    list[str], Argument(metavar="[KEY=VALUE]...", help="Such as env.kwargs.size=8.")
]
OwnConfig = Annotated[str | None, Option(help="A preset or a file, for a policy outside its run.")]
EpisodeCount = Annotated[int, Option(min=1, max=10**6)]
Seed = Annotated[int, Option(min=0, max=2**32 - 2 * 10**6, help="Episode i gets seed + i.")]
Epsilon = Annotated[float, Option(min=0, max=1, help="Chance of a random action.")]
PoolWorkers = Annotated[int, Option(min=0, max=1024, help="Step environments in a pool.")]

"""A sweep's runs, and what it writes for each before that starts."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ...configs.goals import GOALS, goal_reached
from ...configs.loading import dump_config
from ...configs.schema import Config
from ...core.errors import ConfigError
from ...processes.machine import GPU_LEARNER_CPUS
from ...storage.drafts import drafts
from ...storage.files import lock_folder, read_bytes
from ...storage.upgrade import SWEEP
from ...tracking.labels import FILE, Labels
from ...tracking.run_folder import RunFolder
from ...tracking.stored_run import StoredRun
from ..slurm.commands import check_not_queued

JOB_ID, COMMANDS = "job-id", "configs/commands.json"


class Command(NamedTuple):
    """Where a run's settings came from: the preset, if any, and the keys that the user set.

    It tells a setting that the user has since removed from one that a release has retuned.
    """

    preset: str | None
    keys: list[str]


@dataclass
class SweepRun:
    """One run of a sweep. `prepare` gives its config the algorithm's defaults."""

    name: str
    labels: Labels
    config: Config
    command: Command
    stored: StoredRun | None  # what an earlier command has left of it
    home: Path  # of the sweep
    unwritten: frozenset[str]  # as in `Layers`

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.home / self.name)

    @property
    def file(self) -> Path:
        return self.home / "configs" / f"{self.name}.yaml"

    @property
    def is_finished(self) -> bool:
        """Whether an earlier command has taken it to one of today's stop rules."""
        ending, stop = self.stored and self.stored.ending, self.config.stop
        if not ending or ending.stop_reason == "failed":
            return False
        score = ending.stop_reason in GOALS and self.stored and self.stored.confirmed_score
        if score and goal_reached(self.config, *score):
            return True
        rules = [(ending.env_steps, stop.env_steps), (ending.seconds, stop.seconds)]
        return any(goal is not None and reached >= goal for reached, goal in rules)


def run_command(inline: bool) -> list[str]:
    """The command for one run, to be followed by a config and a run folder."""
    return [sys.executable, "-P", "-m", "qtroupe.launch", "carry-on", *["--inline"] * inline]


@contextlib.contextmanager
def taking_over(runs: list[SweepRun]) -> Iterator[None]:
    """Writes their configs, unless waiting runs of an earlier command have yet to read them."""
    folder = runs[0].file.parent
    with lock_folder(folder):
        check_not_queued(folder / JOB_ID, runs[0].home)
        path = runs[0].home / COMMANDS
        commands = read_commands(path) | {one.name: one.command for one in runs}
        entries = {name: command._asdict() for name, command in commands.items()}
        texts = {path: json.dumps({"format": SWEEP.number, "runs": entries}) + "\n"}
        texts |= {run.file: dump_config(run.config) for run in runs}
        texts |= {run.folder.path / FILE: run.labels.dump() for run in runs if any(run.labels)}
        with drafts(*texts) as written:
            for draft, text in zip(written, texts.values(), strict=True):
                draft.write_text(text, "utf-8")
        yield


def cpus_of(config: Config, inline: bool, gpu: bool = False) -> int:
    """The CPUs that a run keeps busy. Replay and the evaluator mostly wait."""
    actors, learner = config.actors, config.learner
    apart = actors.count + config.processes["inference"] * config.inference.threads
    learners = learner.count * max(learner.threads or 1, GPU_LEARNER_CPUS * gpu)
    return learners + actors.count * actors.workers + (0 if inline else apart)


def read_commands(path: Path) -> dict[str, Command]:
    """The command of each run, by its name. Older sweeps have none."""
    try:
        runs = SWEEP.read(path, json.loads(read_bytes(path)))["runs"]
        return TypeAdapter(dict[str, Command]).validate_python(runs)
    except ConfigError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Delete it to go on.") from None

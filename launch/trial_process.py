"""Runs an algorithm's trial in a process of its own, for a coordinator that must not import it.

The request goes to a fork with torch as JSON, and the facts come back so.
"""

import contextlib
import dataclasses
import faulthandler
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator

from pydantic import TypeAdapter

from ..configs.cluster import ClusterConfig
from ..configs.loading import dump_config, parse_config
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmFacts
from ..core.errors import ConfigError, RunError
from ..core.lifeline import Lifeline
from ..core.spec import EnvSpec
from ..core.user_code import take_arguments
from ..core.watchdog import raising_if_stuck
from .forks import Forks, open_forks
from .restarts import describe_exit
from .user_modules import find_user_modules

TryAlgorithm = Callable[[EnvSpec], AlgorithmFacts]


@contextlib.contextmanager
def open_trial(config: Config, here: bool) -> Iterator[TryAlgorithm]:
    """Gives a function that tries the algorithm. A fork server is importing torch meanwhile.

    It runs in this process with `here`, and where that has imported all that it needs anyway.
    """
    modules = {"torch", *(path.module for _, path in config.agent_import_paths)}
    if here or modules <= sys.modules.keys():
        yield lambda spec: _try_here(config, spec)
        return
    with open_forks() as forks:
        yield lambda spec: _ask(forks, config, spec)


def _try_here(config: Config, spec: EnvSpec) -> AlgorithmFacts:
    from .trial import try_algorithm

    with raising_if_stuck(config.cluster.timeout):
        return try_algorithm(config, spec)


def _ask(forks: Forks, config: Config, spec: EnvSpec) -> AlgorithmFacts:
    timeout, name = config.cluster.timeout, config.algorithm.id
    plain = config.model_copy(update={"cluster": ClusterConfig(timeout=timeout)})
    request = {"config": dump_config(plain, only_given=True), "spec": dataclasses.asdict(spec)}
    try:
        status, output = _run(forks, json.dumps(request))
    except ChildProcessError:
        raise RunError(f"the process that was to try {name} died as it imported torch") from None
    if status or not output:
        raise RunError(f"the process that tried {name} {describe_exit(status or 0)}")
    answer = json.loads(output)
    if "error" in answer:
        raise (ConfigError if answer["bad_config"] else RunError)(answer["error"])
    return TypeAdapter(AlgorithmFacts).validate_python(answer["facts"])


def _run(forks: Forks, request: str) -> tuple[int | None, bytes]:
    """The exit status and the answer of a fork that gets this request."""
    with tempfile.TemporaryFile() as file, contextlib.ExitStack() as cleanup:
        file.write(request.encode())
        file.seek(0)
        spare, lifeline = forks.spare(torch=True), Lifeline()
        cleanup.callback(lifeline.cut)
        process = spare.run(f"{__name__}:main", ["trial", file.fileno(), lifeline.child_end])
        lifeline.attach(process.pid, whole_group=True)
        cleanup.callback(process.kill)
        status = process.wait()
        file.seek(0)
        return status, file.read()


def main() -> None:
    """Replaces the request in its file by the answer."""
    faulthandler.enable()
    os.dup2(2, 1)  # a command's own output may be JSON
    with os.fdopen(int(take_arguments()[1]), "r+", encoding="utf-8") as file:
        request = json.load(file)
        file.seek(0)
        file.truncate()
        find_user_modules()
        spec = TypeAdapter(EnvSpec).validate_python(request["spec"])
        try:
            facts = _try_here(parse_config(request["config"]), spec)
            json.dump({"facts": dataclasses.asdict(facts)}, file)
        except (ConfigError, RunError) as error:
            json.dump({"error": str(error), "bad_config": isinstance(error, ConfigError)}, file)
    os._exit(0)  # a thread of the user's would keep the run waiting

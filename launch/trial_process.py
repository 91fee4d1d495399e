"""Runs an algorithm's trial in a process of its own, for a coordinator that must not import it.

The request goes to `python -m qtroupe.launch.trial_process` as JSON, and the facts come back so.
"""

import contextlib
import dataclasses
import faulthandler
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

from pydantic import TypeAdapter

from ..configs.cluster import ClusterConfig
from ..configs.loading import dump_config, parse_config
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmFacts
from ..core.errors import ConfigError, RunError
from ..core.spec import EnvSpec
from ..core.watchdog import raising_if_stuck
from .restarts import describe_exit
from .startup import gc_paused
from .threads import start_with_one_thread
from .trial_start import trial_process
from .user_modules import find_user_modules

TryAlgorithm = Callable[[EnvSpec], AlgorithmFacts]


@contextlib.contextmanager
def open_trial(config: Config, here: bool) -> Iterator[TryAlgorithm]:
    """Gives a function that tries the algorithm. A process for it is importing torch meanwhile.

    It runs in this process with `here`, and where that has imported all that it needs anyway.
    """
    modules = {"torch", *(path.module for _, path in config.agent_import_paths)}
    if here or modules <= sys.modules.keys():
        yield lambda spec: _try_here(config, spec)
        return
    with trial_process() as process:
        yield lambda spec: _ask(process, config, spec)


def _try_here(config: Config, spec: EnvSpec) -> AlgorithmFacts:
    from .trial import try_algorithm

    with raising_if_stuck(config.cluster.timeout):
        return try_algorithm(config, spec)


def _ask(process: subprocess.Popen, config: Config, spec: EnvSpec) -> AlgorithmFacts:
    timeout, name = config.cluster.timeout, config.algorithm.id
    plain = config.model_copy(update={"cluster": ClusterConfig(timeout=timeout)})
    request = {"config": dump_config(plain, only_given=True), "spec": dataclasses.asdict(spec)}
    output, _ = process.communicate(json.dumps(request).encode())
    if process.returncode or not output:
        raise RunError(f"the process that tried {name} {describe_exit(process.returncode)}")
    answer = json.loads(output)
    if "error" in answer:
        raise (ConfigError if answer["bad_config"] else RunError)(answer["error"])
    return TypeAdapter(AlgorithmFacts).validate_python(answer["facts"])


def main() -> None:
    start_with_one_thread()
    faulthandler.enable()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the algorithm prints is no part of the answer
    with gc_paused():
        importlib.import_module(".trial", __package__)

    find_user_modules()
    request = json.load(sys.stdin)
    spec = TypeAdapter(EnvSpec).validate_python(request["spec"])
    try:
        facts = _try_here(parse_config(request["config"]), spec)
        json.dump({"facts": dataclasses.asdict(facts)}, answer)
    except (ConfigError, RunError) as error:
        json.dump({"error": str(error), "bad_config": isinstance(error, ConfigError)}, answer)
    answer.flush()
    sys.stdout.flush()
    os._exit(0)  # taking torch down would only keep the run waiting


if __name__ == "__main__":
    main()

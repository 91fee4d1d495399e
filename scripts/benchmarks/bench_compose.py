"""Builds the image and runs compose.yaml under a private Docker engine, through stops and kills.

Needs Debian 12, root, debootstrap, iproute2, iptables and micromamba. Exits with status 1 if a
check fails.
"""

import argparse
import contextlib
import fcntl
import json
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from commands import machine
from compose_base import provide_base
from compose_checks import plain_run, troubled_run
from compose_engine import CommandError, Engine, check_requirements
from compose_project import REPOSITORY, CheckError, Project


def run(options: argparse.Namespace, folder: Path) -> Generator[str, None, None]:
    """Yields a line about each step that has passed."""
    engine = Engine(options.cache, folder)
    with engine.running():
        project = Project(engine, {})
        down = ("down", "--volumes", "--remove-orphans", "--timeout", 0)
        project.compose(*down)  # what a killed benchmark has left
        provide_base(engine, REPOSITORY, options.extras, options.cache)
        engine.join_network()
        version = engine.run("docker", "version", "--format", "{{.Server.Version}}").strip()
        yield f"Docker {version} is up, with {project.compose('version').strip()}"
        runs = {
            "plain": plain_run(engine, options.builder, options.extras),
            "troubled": troubled_run(engine, folder / "workspace"),
        }
        for name, steps in runs.items():
            try:
                yield from steps
            finally:
                (folder / f"{name}.log").write_text(project.compose("logs", "--timestamps"))
                project.compose(*down)
        engine.run("docker", "image", "prune", "--force")


def measure(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    started = last = time.monotonic()
    steps, problem = [], None
    try:
        with contextlib.closing(run(options, folder)) as lines:
            for line in lines:
                steps.append({"passed": line, "seconds": round(time.monotonic() - last, 1)})
                last = time.monotonic()
                output = sys.stderr if options.json else sys.stdout
                print("{seconds:6.1f} s  {passed}".format(**steps[-1]), file=output, flush=True)
    except (CheckError, CommandError) as error:
        problem = str(error)
    seconds = round(time.monotonic() - started, 1)
    return {"passed": problem is None, "problem": problem, "seconds": seconds, "steps": steps}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench compose", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--builder", choices=["buildkit", "classic"], default="buildkit")
    parser.add_argument("--extras", default="popgym", help="in the image (default: popgym)")
    parser.add_argument(
        "--cache",
        type=lambda text: Path(text).expanduser().resolve(),
        default="~/.cache/qtroupe/compose",
        help="for the engine and its images (default: %(default)s)",
    )
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes")
    options = parser.parse_args()
    check_requirements()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too

    options.cache.mkdir(parents=True, exist_ok=True)
    with (options.cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two engines cannot share their images
        folder = Path(tempfile.mkdtemp(prefix="qtroupe-compose-"))
        print(f"the engine's and the containers' logs go to {folder}", file=sys.stderr, flush=True)
        result = measure(options, folder)
    if result["passed"] and not options.keep:
        shutil.rmtree(folder)
    if options.json:
        # Ratios are ours ÷ a peer's, and this benchmark has only checks.
        print(json.dumps({"machine": machine(), **result, "ratios": {}}, indent=2))
    else:
        verdict = "passed" if result["passed"] else f"FAILED: {result['problem']}"
        print(f"{result['seconds']:6.1f} s  in all, {verdict}")
    sys.exit(0 if result["passed"] else 1)


if __name__ == "__main__":
    main()

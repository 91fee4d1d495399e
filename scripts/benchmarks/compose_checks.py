"""Two runs under Compose: one as the manual starts it, and one that is stopped, killed and scaled.

Each is a generator, which yields a line about every check that it has passed.
"""

import contextlib
import http.client
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compose_engine import Engine
from compose_project import REPOSITORY, CheckError, Container, Project, wait_for
from ruamel.yaml import YAML

from qtroupe.agents.policy.file import BEST, read_policy
from qtroupe.coordinator.status import Report

MARK = 475
EPISODES = 100
INTERRUPTED = 130
ROLES = ("coordinator", "replay", "learner", "inference", "actor", "evaluator")
_SAVED = {"learner": "weights_updates", "replay": "stored_steps"}


def plain_run(engine: Engine, builder: str, extras: str) -> Iterator[str]:
    """The `cartpole` preset with two actors, from the build to the roles' own exit."""
    build = {"DOCKER_BUILDKIT": str(int(builder == "buildkit")), "QTROUPE_EXTRAS": extras}
    project = Project(engine, build | {"QTROUPE_ACTORS": "2"})
    project.compose("up", "--build", "--detach")
    yield f"`up --build` builds qtroupe[{extras}] with the {builder} builder"
    report = project.wait_for_report("the start", lambda report: report["phase"] != "starting")
    hosts = {row["host"] for row in report["roles"] if row["role"] == "actor"}
    _expect(len(hosts) == 2, f"the run has the actors {hosts}")
    yield f"CartPole with 2 actor containers scores {_solve(project, 'run'):.1f}"


def troubled_run(engine: Engine, workspace: Path) -> Iterator[str]:
    """A user's module and config, with remote inference. It cannot end before the last fault."""
    project = Project(
        engine,
        {
            "QTROUPE_WORKSPACE": str(_fill(workspace)),
            "QTROUPE_CONFIG": "my task.yaml",
            "QTROUPE_OVERRIDES": "checkpoint.every=1e6",  # so that only `stop` saves
            "QTROUPE_RUN": "troubled",
            "QTROUPE_ACTORS": "3",
            "QTROUPE_INFERENCE": "1",
        },
    )
    project.compose("up", "--detach", "--scale", "actor=2")
    _wait_for_work(project)
    yield _scale(project, 3)
    yield _check_health(project)
    yield _check_tensorboard("troubled")
    status = ["exec", "coordinator", "qtroupe", "status", "/runs/troubled", "--json"]
    _expect(json.loads(project.compose(*status))["phase"] == "running", "`status` sees no run")

    before = _wait_for_work(project)
    saved = {role: _counter(before, role, name) for role, name in _SAVED.items()}
    project.compose("stop")
    _expect_exits(project, INTERRUPTED)
    project.compose("up", "--detach")
    for role, least in saved.items():
        _expect_state(project, role, least)
    _wait_for_work(project)
    yield "`stop` and `up` keep {learner:.0f} updates and {replay:.0f} steps".format(**saved)
    yield _scale(project, 2)

    for role in ROLES:
        victim = project.containers(role)[0]
        engine.run("docker", "kill", victim.id)
        yield _revive(project, victim, saved.get(role))
    faulty_updates = _counter(_wait_for_work(project), "learner", "weights_updates")

    (workspace / "hold").unlink()
    score = _solve(project, "troubled")
    updates = read_policy(project.volume("runs") / "troubled" / BEST).updates
    _expect(updates > faulty_updates, "the best weights are from before the last fault")
    yield f"after all that, CartPole from the workspace's module scores {score:.1f}"


def _fill(workspace: Path) -> Path:
    yaml = YAML(typ="safe")
    config = yaml.load(REPOSITORY / "configs/cartpole.yaml")
    config["env"]["id"] = "held_cartpole:HeldCartPole"
    del config["stop"]["seconds"]  # the faults' time would count
    workspace.mkdir()
    yaml.dump(config, workspace / "my task.yaml")
    shutil.copy(Path(__file__).with_name("workloads") / "held_cartpole.py", workspace)
    (workspace / "hold").touch()
    for path in (workspace, *workspace.iterdir()):
        path.chmod(0o755)  # for the image's user, whatever the umask
    return workspace


def _scale(project: Project, actors: int) -> str:
    others = [role for role in ROLES if role != "actor"]
    before = {(one.id, one.started) for one in project.containers(*others)}
    project.compose("up", "--detach", "--scale", f"actor={actors}")
    _expect(len(project.containers("actor")) == actors, "the number of actors is wrong")
    _wait_for_work(project)
    after = {(one.id, one.started) for one in project.containers(*others)}
    _expect(after == before, "another role was restarted")
    return f"`--scale actor={actors}` gives {actors} working actors, and restarts nothing"


def _revive(project: Project, victim: Container, saved: float | None) -> str:
    """Starts a container that was killed. It must work again, and no other may need a restart."""
    role = victim.service
    if role != "coordinator":  # or its last heartbeat would pass for its successor's
        project.wait_for_report(f"the {role} to be missed", lambda r: victim.host not in _ready(r))
    project.engine.run("docker", "start", victim.id)
    if saved:
        _expect_state(project, role, saved)
    _wait_for_work(project)
    restarted = [one.service for one in project.containers() if one.restarts]
    _expect(not restarted, f"Docker had to restart {restarted}")
    return f"the run goes on after `docker kill` and `docker start` of the {role}"


def _check_health(project: Project) -> str:
    def all_healthy() -> bool:
        health = [(one.service, one.health) for one in project.containers(*ROLES, "tensorboard")]
        _expect(all(state != "unhealthy" for _, state in health), f"the health is {health}")
        return all(state == "healthy" for _, state in health)

    wait_for("the health checks", all_healthy)
    return "every role and TensorBoard turn healthy"


def _check_tensorboard(run: str) -> str:
    def points() -> list[Any]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 6006, timeout=60)) as page:
            query = f"run={run}/tensorboard&tag=progress/updates"
            page.request("GET", f"/data/plugin/scalars/scalars?{query}")
            reply = page.getresponse()
            return [point for point in json.load(reply) if point[2]] if reply.status == 200 else []

    return f"TensorBoard's published port serves {len(wait_for('a curve', points))} points"


def _solve(project: Project, run: str) -> float:
    """Waits for the run's end, and scores its best policy on unseen episodes, in a container."""
    wait_for("the run's end", lambda: not any(one.running for one in project.containers(*ROLES)))
    _expect_exits(project, 0)
    with tempfile.TemporaryDirectory() as copy:
        project.compose("cp", f"coordinator:/runs/{run}", copy)
        summary = json.loads(Path(copy, run, "summary.json").read_text())
    _expect(summary["stop_reason"] == "eval_return", f"the run ended with {summary}")
    container = ["run", "--rm", "--no-deps", "--entrypoint", "qtroupe", "evaluator"]
    played = project.compose(*container, "eval", f"/runs/{run}", "--episodes", EPISODES, "--json")
    score = json.loads(played)["mean_return"]
    _expect(score >= MARK, f"the policy scores {score}, below {MARK}")
    return score


def _wait_for_work(project: Project) -> Report:
    """Waits until the roles with a container are ready, and each actor and the learner move."""
    hosts = {one.host for one in project.containers(*ROLES) if one.service != "coordinator"}
    first = project.wait_for_report("all roles", lambda report: _ready(report).keys() == hosts)
    counters = {"actor": "env_steps", "learner": "updates"}
    work = {
        host: (name, row["counters"].get(name, 0))
        for host, row in _ready(first).items()
        if (name := counters.get(row["role"]))
    }

    def moved(report: Report) -> bool:
        rows = _ready(report)
        return rows.keys() == hosts and all(
            rows[host]["counters"].get(name, 0) > done for host, (name, done) in work.items()
        )

    return project.wait_for_report("steps and updates", moved)


def _expect_state(project: Project, role: str, least: float) -> None:
    """The first count of a new process must be what was saved, so it cannot have been made anew."""
    [container], name = project.containers(role), _SAVED[role]
    report = project.wait_for_report(f"the {role}", lambda r: container.host in _ready(r))
    found = _counter(report, role, name)
    _expect(found >= least > 0, f"the {role} came back with {found} {name}, of {least}")


def _expect_exits(project: Project, status: int) -> None:
    for one in project.containers(*ROLES):
        _expect(one.exit_code == status, f"the {one.service} exited with {one.exit_code}")
        _expect(not one.restarts, f"Docker had to restart the {one.service}")


def _ready(report: Report) -> dict[str, dict[str, Any]]:
    return {row["host"]: row for row in report["roles"] if row["state"] == "ready"}


def _counter(report: Report, role: str, name: str) -> float:
    return sum(row["counters"].get(name, 0) for row in report["roles"] if row["role"] == role)


def _expect(holds: bool, problem: str) -> None:
    if not holds:
        raise CheckError(problem)

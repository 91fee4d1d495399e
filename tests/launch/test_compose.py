"""compose.yaml without an engine: its services' own commands, as plain processes on loopback."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support.commands import free_address, until
from support.small_runs import TEN_STEPS

from qtroupe.configs.cluster import ClusterConfig

ROOT = Path(__file__).parents[2]
ROLES = ("coordinator", "replay", "learner", "inference", "actor", "evaluator")
VARIABLES = {
    "QTROUPE_CONFIG": "my config.yaml",
    "QTROUPE_OVERRIDES": "stop.env_steps=3000 'agent.network.hidden=[8, 8]'",
    "QTROUPE_ACTORS": "2",
    "QTROUPE_INFERENCE": "1",
}


def read_services(variables, file="compose.yaml"):
    text = (ROOT / file).read_text()
    text = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda m: variables.get(m[1]) or m[2], text)
    text = re.sub(r"\$\{(\w+):\+([^}]*)\}", lambda m: m[2] if variables.get(m[1]) else "", text)
    return YAML(typ="safe", pure=True).load(text)["services"]


def command_of(service):
    return service["entrypoint"] + shlex.split(service.get("command", ""))


class Containers:
    """Stands in for the engine: volumes are folders, and the coordinator's host is loopback."""

    def __init__(self, commands, stand_ins):
        self.services, self.started = read_services(VARIABLES), []
        self._folder, self._address = commands.folder, free_address()
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._env = os.environ | stand_ins | {"PATH": path}

    def up(self, name):
        return self._start(name, command_of(self.services[name]))

    def check(self, name):
        return self._start(name, ["sh", "-c", self.services[name]["healthcheck"]["test"]])

    def _start(self, name, command):
        command = [word.replace("tcp://coordinator:7700", self._address) for word in command]
        for volume in self.services[name]["volumes"]:
            if isinstance(volume, str):
                source, target = volume.split(":")[:2]
                command = [word.replace(target, str(self._folder / source)) for word in command]
        self.started.append(subprocess.Popen(command, cwd=self._folder, env=self._env))
        return self.started[-1]


@pytest.fixture
def containers(commands, stand_ins):
    containers = Containers(commands, stand_ins)
    yield containers
    for process in containers.started:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_the_services_own_commands_train_to_the_end(containers, tmp_path):
    (tmp_path / "my config.yaml").write_text(json.dumps(TEN_STEPS))
    assert containers.up("keys").wait() == 0
    keys = (tmp_path / "keys/qtroupe.key").read_text()
    assert containers.up("keys").wait() == 0
    assert (tmp_path / "keys/qtroupe.key").read_text() == keys

    # Without actors the run cannot start, so it cannot end under the health checks.
    roles = [containers.up(name) for name in ROLES if name != "actor"]
    until(lambda: containers.check("inference").wait() == 0)
    checks = {name: containers.check(name) for name in ("coordinator", "inference", "actor")}
    statuses = {name: check.wait() for name, check in checks.items()}
    assert statuses == {"coordinator": 0, "inference": 0, "actor": 1}

    roles += [
        containers.up("actor") for _ in range(containers.services["actor"]["deploy"]["replicas"])
    ]
    assert [role.wait(100) for role in roles] == [0] * 7  # which `on-failure` leaves down
    run = tmp_path / "runs/run"
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["stop_reason"], summary["eval_return"]) == ("env_steps", 10)
    assert 3000 <= summary["env_steps"] < 3000 + 2 * 4
    assert {"learner", "replay-0"} <= {path.name for path in (run / "checkpoints").iterdir()}


def test_restarts_are_bounded_and_only_tensorboard_is_published():
    services = read_services({})
    for role in ROLES:
        assert re.fullmatch(r"on-failure:\d+", services[role]["restart"])
        assert services[role]["healthcheck"]["test"].endswith(f"--check {role}")
    assert services["inference"]["deploy"]["replicas"] == 0
    assert "actors.inference=remote" not in command_of(services["actor"])
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert published == {"tensorboard": ["127.0.0.1:6006:6006"]}


def test_stop_outwaits_the_longest_update():
    for role in ("coordinator", "replay", "learner"):
        minutes = int(read_services({})[role]["stop_grace_period"].removesuffix("m"))
        assert minutes * 60 > ClusterConfig().timeout


def test_one_service_builds_the_image_of_all_and_gpus_get_another():
    cpu, gpu = read_services({}), read_services({}, "compose.gpu.yaml")
    images = {(cpu[name]["image"], gpu[name]["image"]) for name in cpu}
    assert images == {("qtroupe:cpu", "qtroupe:cu130")}
    assert [name for name in cpu if "build" in cpu[name] | gpu[name]] == ["keys"]
    assert "TORCH" not in cpu["keys"]["build"]["args"]
    assert gpu["keys"]["build"]["args"]["TORCH"] == "cu130"


def find_compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version"], capture_output=True, text=True)
            if version.stdout.startswith("Docker Compose"):  # version 1 words it otherwise
                return command
    return pytest.skip("needs Docker Compose, though no engine")


def test_compose_itself_reads_the_files_as_these_tests_do():
    files = ["-f", "compose.yaml", "-f", "compose.gpu.yaml"]
    command = [*find_compose(), *files, "config", "--format", "json"]
    env = {k: v for k, v in os.environ.items() if not k.startswith("QTROUPE_")} | VARIABLES
    theirs = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))["services"]
    for name, ours in read_services(VARIABLES).items():
        assert theirs[name]["entrypoint"] + (theirs[name].get("command") or []) == command_of(ours)
    assert theirs["actor"]["deploy"]["replicas"] == 2
    [gpus] = theirs["learner"]["deploy"]["resources"]["reservations"]["devices"]
    assert gpus["capabilities"] == ["gpu"]

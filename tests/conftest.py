import functools
import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from qtroupe.launch import forks as run_forks
from qtroupe.processes.machine import start_with_one_thread

start_with_one_thread()
pytest.register_assert_rewrite("support")
# `nohup` and a shell's `&` have these ignored, which the processes that tests start would inherit.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
# So that the processes which tests start find `known_envs`, and parts that a test module defines.
_TESTS = Path(__file__).parent
_USER_CODE = _TESTS / "support/user_code"
_FOLDERS = sorted({_TESTS, _USER_CODE, *(test.parent for test in _TESTS.rglob("test_*.py"))})
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), *map(str, _FOLDERS)])
)
# The record of started runs and the user's key are the tests' own. The stored runs are not theirs.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name
_EXAMPLES = _TESTS.parent / "examples"
os.environ["QTROUPE_ALLOW"] = ",".join(
    path.stem
    for folder in (*_FOLDERS, _EXAMPLES, _EXAMPLES / "algorithms")
    for path in folder.glob("*.py")
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    phases=[Phase.explicit, Phase.generate],  # shrinking a whole run would take minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Only one worker imports torch's ONNX exporter, which takes seconds."""
    for item in items:
        if "onnx" in item.name.partition("[")[0] and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("onnx"))


def pytest_runtest_setup(item):
    if (group := item.get_closest_marker("xdist_group")) and group.args == ("onnx",):
        _keep_onnx_registry()


@functools.cache
def _keep_onnx_registry():
    """The exporter would parse the source of all its operators anew for each export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def pytest_collection_finish():
    gc.freeze()  # Hypothesis collects garbage often, and would walk through all of torch each time
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def shared_forks():
    """One pair of fork servers for all runs and probes, so that torch is imported once for them."""
    # Commands are their forks too, and roles import test modules for the parts that those define.
    run_forks.WITHOUT_TORCH += ("qtroupe.cli.main", "qtroupe.launch.training", "support.forked")
    run_forks.WITH_TORCH += ("qtroupe.launch.inline", "qtroupe.evaluation.evaluator", "pytest")
    with run_forks.open_forks(start=False) as forks:
        yield forks


@pytest.fixture
def forked_workers(shared_forks, monkeypatch):
    """Pools fork their workers from the shared server, where starting them is not the subject."""
    monkeypatch.setattr(
        "qtroupe.envs.pool.workers.Child", lambda job: shared_forks.start(job, True)
    )


@pytest.fixture
def stand_ins(shared_forks):
    """Variables under which the commands that another program starts are forks too."""
    from support.stand_ins import serving_stand_ins

    shared_forks.is_ready()  # starts the servers, which several threads must not do at once
    with serving_stand_ins() as variables:
        yield variables


@pytest.fixture
def forked_sweeps(stand_ins, monkeypatch):
    """The runs of a sweep are forks, where starting them is not the subject."""
    from support.stand_ins import SITE

    monkeypatch.setenv("TEST_STAND_INS", stand_ins["TEST_STAND_INS"])
    monkeypatch.syspath_prepend(SITE)  # a child's PYTHONPATH comes from there


@pytest.fixture
def address():
    """An ipc address of our own. Not under `tmp_path`, which can be too long for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"ipc://{folder}/socket"


@pytest.fixture
def transport():
    from qtroupe.protocol.sockets import Transport

    with Transport() as transport:
        yield transport


@pytest.fixture
def commands(tmp_path):
    from support.commands import Commands

    commands = Commands(tmp_path)
    yield commands
    commands.end_all()

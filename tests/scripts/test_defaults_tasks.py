import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
from gymnasium.utils.env_checker import check_env

from qtroupe.configs.loading import load_config

ROOT = Path(__file__).parents[2]
tasks = runpy.run_path(str(ROOT / "scripts/benchmarks/defaults_tasks.py"))
TASKS = tasks["TASKS"]
APPLIED = [name for name, task in TASKS.items() if task.family == "applied"]


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """Other tests have modules with the same names as the tasks'."""
    monkeypatch.setattr(sys, "path", [*tasks["MODULE_FOLDERS"], *sys.path])
    earlier = {name: sys.modules.pop(name) for name in APPLIED if name in sys.modules}
    yield
    for name in APPLIED:
        sys.modules.pop(name, None)
    sys.modules.update(earlier)


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")  # natural units
@pytest.mark.parametrize("name", APPLIED)
def test_an_applied_task_passes_gymnasiums_checker(name):
    env = tasks["make_env"](TASKS[name])
    if name == "dispatch":  # the checker knows no masks, and the first row always has a job
        env.action_space.sample = lambda: 0
    check_env(env, skip_render_check=True)


@pytest.mark.parametrize("name", ["battery", "autoscaling", "pricing", "maintenance"])
def test_a_rule_gives_its_recorded_score(name):
    assert tasks["rule_score"](TASKS[name]) == pytest.approx(TASKS[name].reference, rel=1e-4)


@pytest.mark.parametrize("name", ["autoscaling", "pricing"])
def test_random_play_gives_its_recorded_score(name):
    assert tasks["random_score"](TASKS[name]) == pytest.approx(TASKS[name].random, rel=1e-4)


def test_a_third_is_set_aside_and_has_no_preset():
    parts = Counter(task.part for task in TASKS.values())
    assert (parts["tuning"], parts["aside"]) == (16, 8)
    with_preset = {load_config(file).env.id for file in ROOT.glob("configs/*.yaml")}
    assert not with_preset & {task.env for task in TASKS.values() if task.part == "aside"}
    assert all(task.reference > task.random for task in TASKS.values())

import functools
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from qtroupe import launch

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("script", "least"),
    [
        ("pool.py", 400),
        ("policy_gradient.py", 150),
        pytest.param("optuna_search.py 2", 100, marks=pytest.mark.long),
        ("team.py", 10),
    ],
)
def test_an_example_reaches_its_return(tmp_path, script, least):
    name, *arguments = script.split()
    command = [sys.executable, EXAMPLES / name, *arguments]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert float(output.split()[-1]) >= least  # random play gets 22 on CartPole, and 3.7 as a team


def test_the_users_own_parts_train_and_play(commands):
    shutil.copytree(EXAMPLES, commands.folder, dirs_exist_ok=True)
    result = commands.invoke("train", "own_parts.yaml", "--run-dir", "run")
    assert result.returncode == 0, result.stderr
    assert json.loads(commands.invoke("eval", "run", "--json").stdout)["mean_return"] == -5


def run_blocks(blocks, commands, programs=None):
    """Writes a page's files and runs its commands. Returns what those print.

    `qtroupe` is a fork that imports nothing anew, unless it is to come from other `programs`.
    """
    path = f"{programs or Path(sys.executable).parent}:{os.environ['PATH']}"
    env, output = os.environ | {"PATH": path, "PYTHONPATH": ""}, ""
    for language, text in blocks:
        if language != "sh":
            (commands.folder / text.split()[1]).write_text(text)  # its first line names it
            continue
        for line in text.replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["qtroupe"] and not programs:
                result = commands.invoke(*words[1:])
            else:
                options = {"cwd": commands.folder, "env": env, "text": True}
                result = subprocess.run(["sh", "-ec", line], capture_output=True, **options)
            assert result.returncode == 0, (line, result.stderr)
            output += result.stdout
    return output


@pytest.mark.timeout(900)
def test_the_tutorial_works_word_for_word(commands, tmp_path, tmp_path_factory):
    """Its first block downloads every dependency, so that runs only with FRESH_INSTALL=1."""
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    (_, install), *blocks = re.findall(r"```(\w+)\n(.*?)```", tutorial, re.S)
    programs = None
    if os.environ.get("FRESH_INSTALL"):
        fresh = tmp_path_factory.mktemp("fresh")
        programs = fresh / "venv/bin"
        env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": ""}
        subprocess.check_call([sys.executable, "-m", "venv", fresh / "venv"])
        subprocess.check_call(["git", "clone", "-q", ROOT, fresh / "clone"])
        subprocess.check_call(["sh", "-ec", install], cwd=fresh / "clone", env=env)
        shutil.rmtree(fresh / "clone")
    output = run_blocks(blocks, commands, programs)
    assert "no likely mistake" in output and "mean return 1 over 100" in output
    assert output.split("\n")[-2].startswith("reached the key and the door")
    assert "(n = 3)" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "figures.pdf").read_bytes().startswith(b"%PDF")


def test_a_short_form_of_the_project_tutorial_works(commands, tmp_path):
    """With a hundredth of its steps, and none of them in processes but the first."""
    _, *blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/inventory.md").read_text(), re.S)
    shorter = {r"(env_steps=\d+)00\b": r"\1", r"\.py 8": ".py 1", "--seeds 2": "--seeds 1"}
    shorter |= {r"qtroupe eval \S+ env.kwargs.holding.*\n.*\n": "", "qtroupe check .*\n": ""}
    shorter |= {r"(eval .*)": r"\1 --episodes 4", "runs/dear": "runs/dear --inline"}
    for pattern, text in shorter.items():
        blocks = [(language, re.sub(pattern, text, block)) for language, block in blocks]
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    config = tmp_path / "inventory.yaml"
    config.write_text(
        config.read_text().replace("400_000", "4000").replace("every: 10_000", "episodes: 4")
    )
    blocks[-2] = (
        "python",
        blocks[-2][1].replace("\n", "\nimport sys; sys.modules['torch'] = None\n", 1),
    )
    output = run_blocks(blocks, commands)
    rule = re.findall(r"base_stock has (\S+) on the same episodes", output)
    assert -200 < float(rule[0]) < -130 and float(rule[1]) < -250
    assert re.search(r"fill_rate +0\.\d+ +0\.9", output) and "starting from the weights" in output
    assert re.search(r"\nstart.demonstrations=inventory:base_stock +1 +-\d", output)
    assert re.search(r"lots to order: \[\d \d \d\] with no stock", output)
    page = (tmp_path / "report.html").read_text()
    assert "carry-on" not in page and "<td>inventory:base_stock</td><td>baseline</td>" in page
    assert all(f">{title}<" in page for title in ("holding_cost_today", "fill_rate", "loss"))
    assert "info/fill_rate" in (tmp_path / "metrics.csv").read_text()


def test_the_tracker_example_logs_each_evaluation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.MagicMock())
    monkeypatch.setattr(launch, "train", functools.partial(launch.train, inline=True))
    run_dir = runpy.run_path(EXAMPLES / "tracker.py")["summary"].run_dir
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    logged = [(c.kwargs["step"], c.args[0]["eval_return"]) for c in mlflow.log_metrics.mock_calls]
    assert logged == [
        (one["env_steps"], one["eval_return"]) for one in lines if "eval_return" in one
    ]
    assert len(logged) > 1


def test_the_version_is_the_projects(commands):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert commands.run("--version").stdout == f"qtroupe {version}\n"


def test_the_guides_algorithm_works_word_for_word(commands):
    guide = (ROOT / "docs/writing-an-algorithm.md").read_text()
    output = run_blocks(re.findall(r"```(python|yaml|sh)\n(.*?)```", guide, re.S)[:3], commands)
    assert "no likely mistake" in output and "stopped (eval_return)" in output
    assert output.endswith("outputs action, q_values\n")


def test_the_docs_name_only_files_that_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for path in re.findall(r"`((?:\w+/)+\w+\.py)`", text):
            assert (ROOT / path).exists(), (page.name, path)
        for path in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / path).exists(), (page.name, path)

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("script", "least"),
    [("pool.py", 400), ("policy_gradient.py", 150), ("optuna_search.py 2", 100), ("team.py", 10)],
)
def test_an_example_reaches_its_return(tmp_path, script, least):
    name, *arguments = script.split()
    command = [sys.executable, EXAMPLES / name, *arguments]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert float(output.split()[-1]) >= least  # random play gets 22 on CartPole, and 3.7 as a team


def test_the_users_own_parts_train_and_play(commands):
    shutil.copytree(EXAMPLES, commands.folder, dirs_exist_ok=True)
    result = commands.run("train", "own_parts.yaml", "--run-dir", "run")
    assert result.returncode == 0, result.stderr
    assert json.loads(commands.run("eval", "run", "--json").stdout)["mean_return"] == -5


def run_blocks(blocks, folder, env):
    """Writes a page's files and runs its commands. Returns what those print."""
    output = ""
    for language, text in blocks:
        if language == "sh":
            output += subprocess.check_output(["sh", "-ec", text], cwd=folder, env=env, text=True)
        else:
            (folder / text.split()[1]).write_text(text)  # its first line names it
    return output


@pytest.mark.timeout(900)
def test_the_tutorial_works_word_for_word(tmp_path, tmp_path_factory):
    """Its first block downloads every dependency, so that runs only with FRESH_INSTALL=1."""
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    (_, install), *blocks = re.findall(r"```(\w+)\n(.*?)```", tutorial, re.S)
    fresh = tmp_path_factory.mktemp("fresh") if os.environ.get("FRESH_INSTALL") else None
    programs = fresh / "venv/bin" if fresh else Path(sys.executable).parent
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": ""}
    if fresh:
        subprocess.check_call([sys.executable, "-m", "venv", fresh / "venv"])
        subprocess.check_call(["git", "clone", "-q", ROOT, fresh / "clone"])
        subprocess.check_call(["sh", "-ec", install], cwd=fresh / "clone", env=env)
        shutil.rmtree(fresh / "clone")
    output = run_blocks(blocks, tmp_path, env)
    assert "no likely mistake" in output and "mean return 1 over 100" in output
    assert output.split("\n")[-2].startswith("reached the key and the door")
    assert "(n = 3)" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "figures.pdf").read_bytes().startswith(b"%PDF")


def test_the_guides_algorithm_works_word_for_word(tmp_path):
    guide = (ROOT / "docs/writing-an-algorithm.md").read_text()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = run_blocks(
        re.findall(r"```(python|yaml|sh)\n(.*?)```", guide, re.S)[:3], tmp_path, env
    )
    assert "no likely mistake" in output and "stopped (eval_return)" in output
    assert output.endswith("outputs action, q_values\n")


def test_the_docs_name_only_files_that_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for path in re.findall(r"`((?:\w+/)+\w+\.py)`", text):
            assert (ROOT / path).exists(), (page.name, path)
        for path in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / path).exists(), (page.name, path)

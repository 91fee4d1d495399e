"""Installed outside the checkout, beside a user's own `replay.py` and `actors.py`."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-P", "-m", "pip"]
OFFLINE = ["-q", "--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
@pytest.mark.slow
def test_an_installed_copy_trains_among_the_users_modules(tmp_path, source):
    checkout, venv, work = tmp_path / "checkout", tmp_path / "venv", tmp_path / "work"
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "runs")
    shutil.copytree(ROOT, checkout, ignore=ignored)
    if source == "wheel":
        call(*PIP, "wheel", *OFFLINE, "-w", tmp_path, checkout)
        requirement = next(tmp_path.glob("qtroupe-*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (
            ["init"],
            ["add", "."],
            [*author, "commit", "--no-gpg-sign", "-m", "copy"],
        ):
            call("git", *arguments, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"

    # It borrows our dependencies by path, which leaves out the hook of our editable install.
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    site = next(venv.glob("lib/python*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(venv / "bin/python", *PIP[1:], "install", *OFFLINE, "--ignore-installed", requirement)
    shutil.rmtree(checkout)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"borrowed.pth", "qtroupe"}

    shutil.copytree(ROOT / "examples", work)
    for name in ("replay", "actors", "learner", "protocol", "configs", "random"):
        (work / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    where = call(
        venv / "bin/python", "-Pc", "import qtroupe.launch as m; print(m.__file__)", env=clean
    )
    assert where.startswith(str(site))
    arguments, reason = {
        "wheel": (["cartpole", "stop.env_steps=3000"], "env_steps"),
        "git": (["corridor.yaml", "stop.seconds=120"], "eval_return"),
    }[source]
    call(venv / "bin/qtroupe", "train", *arguments, cwd=work, env=clean)
    summary = json.loads(next(work.glob("runs/*/summary.json")).read_text())
    assert summary["stop_reason"] == reason and summary["updates"] > 0

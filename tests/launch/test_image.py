"""What the image is built from, without an engine. `scripts/bench compose` builds it."""

import re
import tomllib
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).parents[2]


def is_sent(file):
    """Whether Docker 20.10 sends this file to a build. Later versions are less strict."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if line and not line.startswith("#")]

    def ignored(path):
        """The last rule decides that matches the path or a folder above it."""
        for rule in reversed(rules):
            pieces = re.escape(rule.removeprefix("!")).split(r"\*\*/")
            pattern = "(.*/)?".join(piece.replace(r"\*", "[^/]*") for piece in pieces)
            if re.fullmatch(f"{pattern}(/.*)?", str(path)):
                return not rule.startswith("!")
        return False

    def entered(folder):
        """An ignored folder is, only if an exception starts with its name, with no wildcard."""
        return not ignored(folder) or any(rule.startswith(f"!{folder}/") for rule in rules)

    return not ignored(file) and all(map(entered, PurePosixPath(file).parents[:-1]))


def test_the_build_gets_every_file_of_the_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    setuptools = settings["tool"]["setuptools"]
    needed = ["pyproject.toml", "constraints.txt", settings["project"]["readme"]]
    for package in setuptools["packages"]:
        folder = ROOT.joinpath(*package.split(".")[1:])
        for pattern in ["*.py", *setuptools["package-data"].get(package, [])]:
            needed += [path.relative_to(ROOT).as_posix() for path in folder.glob(pattern)]
    assert {"configs/cartpole.yaml", "envs/pool/workers.py"} <= set(needed)
    assert [file for file in needed if not is_sent(file)] == []


@pytest.mark.parametrize(
    "file", [".env", "cluster.key", "configs/cluster.key", ".venv/pyvenv.cfg", "runs/a/config.yaml"]
)
def test_the_build_gets_no_secret_run_or_venv(file):
    assert not is_sent(file)


def test_the_first_install_takes_torch_for_the_cpu():
    """Any other would take the default build for Linux, which brings CUDA."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    for name, default in re.findall(r"^ARG (\w+)=(.*)", text, re.MULTILINE):
        text = text.replace(f"${{{name}}}", default)
    first = re.search(r"pip install [^&\n]*", text)[0]
    assert re.search(r" torch +--index-url \S+/whl/cpu\b", first)

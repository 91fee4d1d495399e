"""A stand-in for the Dockerfile's base image, for an engine that can reach no registry or index.

It is a minimal Debian 12 with its Python 3.11, and holds the wheels that the build installs.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from compose_engine import Engine

NAME = "python:3.11-slim"
_PIP_CONF = "[global]\nno-index = true\nfind-links = /wheels\n"


def provide_base(engine: Engine, repository: Path, extras: str, cache: Path) -> None:
    """Gives the engine an image called `NAME`, from which `qtroupe[extras]` can be installed."""
    settings = tomllib.loads((repository / "pyproject.toml").read_text())
    project, constraints = settings["project"], repository / "constraints.txt"
    requirements = settings["build-system"]["requires"] + project["dependencies"]
    requirements += _requirements_of(extras, project["optional-dependencies"])
    recipe = repr((requirements, constraints.read_text()))
    label = f"recipe={hashlib.sha256(recipe.encode()).hexdigest()}"
    if not engine.run("docker", "images", "--quiet", "--filter", f"label={label}", NAME):
        with tempfile.TemporaryDirectory(dir=cache) as draft:
            download = [sys.executable, "-m", "pip", "download", "--dest", Path(draft, "wheels")]
            target = ["--python-version=3.11", "--only-binary=:all:"]
            _run(*download, *target, "--constraint", constraints, *requirements)
            archive = Path(draft, "base.tar")
            _run("tar", "-cf", archive, "-C", _debian(cache), ".", "-C", draft, "wheels")
            engine.run("docker", "import", "--change", f"LABEL {label}", archive, NAME)


def _requirements_of(extras: str, table: dict[str, list[str]]) -> list[str]:
    found = []
    for name in extras.split(","):
        for requirement in table[name]:
            nested = requirement.removeprefix("qtroupe[")
            found += [nested] if nested == requirement else _requirements_of(nested[:-1], table)
    return found


def _debian(cache: Path) -> Path:
    """The root folder of a Debian with Python and pip, which is made once."""
    if not (cache / "debian").exists():
        with tempfile.TemporaryDirectory(dir=cache) as draft:
            root, packages = Path(draft, "root"), "--include=python3,python3-pip,python-is-python3"
            # In a mount namespace, so that an interrupt leaves no /proc mounted in what is deleted.
            _run("unshare", "-m", "debootstrap", "--variant=minbase", packages, "bookworm", root)
            shutil.rmtree(root / "var/cache/apt/archives")
            (root / "usr/lib/python3.11/EXTERNALLY-MANAGED").unlink()
            (root / "etc/pip.conf").write_text(_PIP_CONF)
            root.rename(cache / "debian")
    return cache / "debian"


def _run(*arguments: object) -> None:
    subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)

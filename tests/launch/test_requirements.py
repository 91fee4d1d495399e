"""What an install asks for, on platforms and at versions that the other tests do not run on."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def required(extra, platform):
    for one in map(Requirement, PROJECT["optional-dependencies"][extra]):
        if one.marker and not one.marker.evaluate(platform):
            continue
        if one.name != "qtroupe":
            yield one
        else:
            yield from (inner for name in one.extras for inner in required(name, platform))


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_wheel"),
    [
        ("linux", "x86_64", "3.11", True),
        ("darwin", "arm64", "3.13", True),
        ("linux", "aarch64", "3.11", False),
        ("linux", "x86_64", "3.14", False),
    ],
)
def test_all_extras_bring_box2d_only_where_it_has_a_wheel(system, machine, python, has_wheel):
    platform = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    assert any("box2d" in one.extras for one in required("all", platform)) == has_wheel


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("pydantic", "2.8.2"),  # its JSON Schema has `allOf`, which `init` does not read
        ("matplotlib", "3.7.0"),  # built for NumPy 1, and does not say so
        ("onnxscript", "0.6.0"),  # it exports some slices in a form that does not run
    ],
)
def test_versions_that_are_known_to_fail_are_not_allowed(name, version):
    everything = [*map(Requirement, PROJECT["dependencies"]), *required("all", {})]
    assert {version in one.specifier for one in everything if one.name == name} == {False}

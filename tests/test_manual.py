"""Runs the manual's code, and checks its commands, keys and links.

A block whose first line is `# NAME.py` or `# NAME.yaml` is a file, and the commands that follow a
file are run. A page's other Python blocks share one namespace.
"""

import ast
import functools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from ruamel.yaml import YAML
from support.commands import free_address
from typer.main import get_command

from qtroupe import launch
from qtroupe.cli.main import app
from qtroupe.configs.loading import load_config
from qtroupe.configs.schema import FIELDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL, GUIDE = ROOT / "docs/tutorial.md", ROOT / "docs/writing-an-algorithm.md"
SETS = ROOT / "docs/sets.md"
SHORT = ["stop.env_steps=1200", "evaluation.episodes=2", "evaluation.max_steps=50"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)

pytestmark = pytest.mark.xdist_group("onnx")  # whose tests import the same parts of torch


def blocks_of(page):
    return BLOCK.findall(page.read_text())


def file_name(block):
    named = re.match(r"# (\w+\.(?:py|yaml))\n", block)
    return named and named[1]


def commands_in(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [words for words in lines if words]


def run_qtroupe(arguments):
    stdout = os.dup(1)  # which a command that prints a result points at standard error
    try:
        assert not app(arguments, standalone_mode=False)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@pytest.fixture
def shell(tmp_path, monkeypatch, capfd, forked_sweeps):
    """Runs a block of commands in an empty folder, and returns what they print.

    They share this process and its imports, unless they are to come from other `programs`. All
    training and scoring is cut short, except in the folders `in_full`.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(block, in_full=(), programs=None):
        for program, *arguments in commands_in(block):
            short = not {*in_full} & {*arguments}
            if arguments[0] in ("train", "sweep") and short:
                arguments += [*SHORT, "--inline", *["--seeds", "1"] * (arguments[0] == "sweep")]
            if arguments[0] == "eval" and short:
                arguments.append("--episodes=2")
            if programs:
                env = os.environ | {"PYTHONPATH": ""}
                subprocess.check_call([programs / program, *arguments], env=env)
            elif program == "qtroupe":
                run_qtroupe(arguments)
            elif "qtroupe" in Path(arguments[0]).read_text():
                runpy.run_path(arguments[0])
            else:  # a deployed script, which must do without torch
                code = (
                    f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path(*{arguments})"
                )
                subprocess.check_call([sys.executable, "-c", code])
        return capfd.readouterr().out

    with mock.patch.dict(os.environ):
        yield run
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def install_afresh(command, folder):
    """Installs a clone into a new environment, and returns the folder of its programs."""
    programs = folder / "venv/bin"
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": ""}
    subprocess.check_call([sys.executable, "-m", "venv", folder / "venv"])
    subprocess.check_call(["git", "clone", "-q", ROOT, folder / "clone"])
    subprocess.check_call(["sh", "-ec", command], cwd=folder / "clone", env=env)
    shutil.rmtree(folder / "clone")
    return programs


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_tutorials_policy_beats_its_rule_and_is_deployed(shell, tmp_path, tmp_path_factory):
    """Its first block downloads every dependency, so that runs only with FRESH_INSTALL=1."""
    (_, install), *blocks = blocks_of(TUTORIAL)
    programs, output = None, ""
    if os.environ.get("FRESH_INSTALL"):
        programs = install_afresh(install, tmp_path_factory.mktemp("fresh"))
    for _, block in blocks:
        if name := file_name(block):
            (tmp_path / name).write_text(block)
        else:
            output += shell(block, ["runs/shop"], programs)
    assert "no likely mistake" in output and "starting from the weights" in output
    verdict, lead, error = re.search(r"so the policy (\w+) by (\S+) ± (\S+)", output).groups()
    assert verdict == "leads" and float(lead) > 5 * float(error)
    assert re.search(r"\nlost_sales +[\d.]+ +[\d.]+\n", output)
    assert re.search(r"\nstart.demonstrations=shop:fill_up +1 ", output)
    orders = [int(one) for one in re.search(r"empty shelf: \[(.*)\]", output)[1].split()]
    assert f"Saturday's order: {orders[5]}\n" in output and orders[5] > max(orders[:4])
    page = (tmp_path / "report.html").read_text()
    assert "(n = 1)" in page and "carry-on" not in page
    assert "<td>shop:fill_up</td><td>baseline</td>" in page
    assert ">lost_sales<" in page and ">loss<" in page
    assert "info/lost_sales" in (tmp_path / "metrics.csv").read_text()
    assert (tmp_path / "figures.pdf").read_bytes().startswith(b"%PDF")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "mine"
    return launch.train("cartpole", SHORT, run_dir=folder, inline=True, quiet=True).run_dir


@pytest.fixture
def run_page(shell, trained, monkeypatch, forked_workers):
    """Runs a page's code beside the run `runs/mine`, and returns what its commands print."""

    def shortened(function, steps, target, overrides=(), **options):
        load_config("cartpole", overrides)  # which must be valid, though they are replaced
        return function(target, steps, inline=True, quiet=True, **options)

    for name, steps in (("train", SHORT), ("resume", ["stop.env_steps=1500"])):
        short = functools.partial(shortened, getattr(launch, name), steps)
        monkeypatch.setattr(launch, name, short)
    monkeypatch.setattr("qtroupe.games.RULES", {})
    shutil.copytree(trained, "runs/mine")

    def run(page, in_full=()):
        output, names, follows_file = "", {"__name__": __name__}, False
        for language, block in blocks_of(page):
            if name := file_name(block):
                Path(name).write_text(block)
            elif language == "python":
                exec(block.replace("tcp://127.0.0.1:7800", free_address()), names)
            elif follows_file:
                output += shell(block, in_full)
            follows_file = bool(name)
        return output

    return run


def has_code(page):
    return any(language == "python" or file_name(block) for language, block in blocks_of(page))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if has_code(page) and page not in (TUTORIAL, GUIDE, SETS)],
    ids=lambda page: page.stem,
)
def test_a_pages_code_runs(run_page, page):
    output = run_page(page)
    files = any(file_name(block) for _, block in blocks_of(page))
    assert ("stopped (env_steps)" in output) == files


@pytest.mark.slow
def test_the_guides_algorithms_learn_and_their_variants_run(run_page):
    output = run_page(GUIDE, in_full=["runs/dqn", "runs/a2c"])
    assert "no likely mistake" in output and output.count("stopped (eval_return)") == 2
    assert "outputs action, q_values\n" in output and output.count("stopped (env_steps)") == 2


@pytest.mark.slow
def test_a_policy_for_a_set_is_checked_trained_and_deployed(run_page):
    shutil.copy(ROOT / "examples/jobs.py", "jobs.py")
    output = run_page(SETS)
    assert "no likely mistake" in output and "set jobs: a Sequence, with room for 10" in output
    assert re.search(r"the policy picks (\d)\nthe graph picks \1\n", output)


@pytest.mark.long
def test_a_policy_for_a_set_beats_its_rule_on_larger_instances(run_page):
    shutil.copy(ROOT / "examples/jobs.py", "jobs.py")
    output = run_page(SETS, in_full=["runs/jobs"])
    verdict, lead, error = re.search(r"so the policy (\w+) by (\S+) ± (\S+)", output).groups()
    assert verdict == "leads" and float(lead.replace(",", "")) > 5 * float(error)
    assert "the policy picks 1\nthe graph picks 1\n" in output


def is_key(name):
    """Whether the dotted name is a section or a key, or lies within a key's mapping."""
    return name in FIELDS or any(name.startswith(f"{key}.") and is_leaf(key) for key in FIELDS)


def is_leaf(key):
    return not any(other.startswith(f"{key}.") for other in FIELDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_commands_configs_and_keys_exist(page):
    known = get_command(app).commands
    for language, block in blocks_of(page):
        if language == "yaml":
            load_config(YAML(typ="safe").load(block))
        elif language == "py":  # of an earlier release
            ast.parse(block)
        elif language == "sh":
            for _, name, *arguments in [one for one in commands_in(block) if one[0] == "qtroupe"]:
                known[name].make_context(name, arguments)
    sections = "|".join(key for key in FIELDS if "." not in key and not is_leaf(key))
    names = re.findall(rf"[`'\s]((?:{sections})(?:\.[a-z_]+)+)(?=[`=:])", page.read_text())
    others = {"env.step", "env.free", "cluster.key", "agent.custom", "team.hanabi"}
    others |= {"team.game", "team.parameters"}
    assert not [name for name in names if not is_key(name) and name not in others]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


def links():
    """Each link of the manual, and each mention of a page in the source, with where it starts."""
    for page in PAGES:
        prose = BLOCK.sub("", page.read_text())
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            yield page, page.name * link.startswith("#") + link, page.parent
        for path in re.findall(r"`((?:\w+/)+\w+\.py)`", prose):
            yield page, path, ROOT
    folders = [
        one for one in ROOT.iterdir() if not one.name.startswith(".") and one.name != "tests"
    ]
    files = [
        one for kind in ("py", "yaml") for folder in folders for one in folder.rglob(f"*.{kind}")
    ]
    for file in [*files, *ROOT.glob("*.yaml"), ROOT / "Dockerfile"]:
        for link in re.findall(r"[\w/-]+\.md(?:#[\w-]+)?", file.read_text()):
            yield (
                file,
                link,
                ROOT if link.startswith(("docs/", "README", "CHANGELOG")) else ROOT / "docs",
            )


def test_every_link_leads_to_a_file_and_a_heading():
    broken, found = [], list(links())
    for source, link, start in found:
        path, _, anchor = link.partition("#")
        if not (start / path).exists() or (anchor and anchor not in anchors_of(start / path)):
            broken.append(f"{source.relative_to(ROOT)}: {link}")
    assert not broken and {".md", ".py", ".yaml"} <= {source.suffix for source, *_ in found}
    assert not [one for one in PAGES[2:] if f"(docs/{one.name})" not in PAGES[0].read_text()]

"""`qtroupe report`: runs as one page that needs no other file, as CSV and as PDF."""

import csv
import html
import io
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from ...configs.yaml_text import flow_yaml
from ...launch.trust import Allow, check_trusted, named_by_env
from ...storage.drafts import drafts
from . import figures
from .baselines import Baseline, score_baselines
from .curves import Group, Run, group_runs, read_runs
from .labels import differing_keys
from .table import METHOD, group_table, score_text

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>qtroupe report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em;
       color: #1c1c1c; background: #fff }
h2 { margin-top: 1.8em; font-size: 1.2em }
svg { width: 100%; min-width: 640px; height: auto }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3em .7em; border-bottom: 1px solid #ddd }
div:last-of-type td { white-space: nowrap }
p { color: #555 }
</style>
<h1>qtroupe report</h1>"""
_INTERPRETER_WORDS = 4  # at most, as in `python -u -P -m`


def write_report(
    paths: Sequence[Path],
    page: Path,
    table: Path | None,
    pdf: Path | None,
    functions: Sequence[str] = (),
    allow: Allow = (),
) -> None:
    runs = read_runs(paths)
    for run in runs:
        if functions and run.stored:  # which play in the run's environment
            check_trusted(run.stored, named_by_env(run.config.evaluation_env), allow)
    groups = group_runs(runs)
    baselines = score_baselines(groups, functions)
    wanted = [path for path in (page, table, pdf) if path]
    with drafts(*wanted) as written, mpl.rc_context(figures.STYLE):
        draft_of = dict(zip(wanted, written, strict=True))
        drawn = list(figures.draw(groups, baselines))
        draft_of[page].write_text(_page(groups, baselines, drawn), "utf-8", errors="replace")
        if pdf:
            with PdfPages(draft_of[pdf]) as pages:
                for _, figure in drawn:
                    pages.savefig(figure)
        if table:
            _write_csv(groups, draft_of[table])


def _page(
    groups: Sequence[Group], baselines: Sequence[Baseline], drawn: Sequence[tuple[str, Figure]]
) -> str:
    runs = [run for group in groups for run in group.runs]
    heads, *rows = group_table(groups, baselines)
    parts = [_HEAD, f"<p>{METHOD} Lines and bands show the same.</p>", _table(heads, rows)]
    for title, figure in drawn:
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
        parts += [
            f"<h2>{html.escape(title)}</h2>",
            f"<div><svg{svg.getvalue().partition('<svg')[2]}</div>",
        ]
    if keys := differing_keys([run.settings for run in runs]):
        rows = (
            [key, *(flow_yaml(group.runs[0].settings.get(key)) for group in groups)] for key in keys
        )
        parts += [
            "<h2>Settings that differ</h2>",
            _table(["key", *(group.label for group in groups)], rows),
        ]
    heads = ["run", "seed", "last return", "best return", "stopped by", "git commit"]
    parts += ["<h2>Runs</h2>", _table([*heads, "first command"], map(_run_row, runs))]
    if notices := [[run.name, notice] for run in runs for notice in run.notices]:
        parts += ["<h2>Files that are not whole</h2>", _table(["run", "notice"], notices)]
    return "\n".join(parts) + "\n</html>\n"


def _run_row(run: Run) -> list[str]:
    start = run.starts[0] if run.starts else {}
    git = start.get("git")
    return [
        run.name,
        str(run.settings["seed"]),
        score_text(run.last_return),
        score_text(run.best()),
        run.summary.get("stop_reason", "not ended"),
        git["commit"][:10] + ", changed" * git["changed"] if git else "-",
        _as_typed(start.get("command", ["-"])),
    ]


def _as_typed(command: list[str]) -> str:
    """A recorded command without its interpreter. A sweep starts its runs by one of its own."""
    ours = [i for i, word in enumerate(command) if Path(word).name in ("qtroupe", "qtroupe.launch")]
    if not ours or ours[0] > _INTERPRETER_WORDS:
        return shlex.join(command)
    arguments = command[ours[0] + 1 :]
    return (
        "qtroupe sweep …" if arguments[:1] == ["carry-on"] else shlex.join(["qtroupe", *arguments])
    )


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(
        ["<div><table>", line("th", heads), *(line("td", row) for row in rows), "</table></div>"]
    )


def _write_csv(groups: Sequence[Group], path: Path) -> None:
    rows = [
        {
            "run": _no_formula(run.name),
            "group": _no_formula(group.label),
            "seed": run.settings["seed"],
        }
        | row
        for group in groups
        for run in group.runs
        for row in run.rows
    ]
    columns = dict.fromkeys(["run", "group", "seed", *(name for row in rows for name in row)])
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.DictWriter(file, list(columns))
        writer.writeheader()
        writer.writerows(rows)


def _no_formula(name: str) -> str:
    """A spreadsheet would evaluate such a folder's name."""
    return f"./{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name

"""`qtroupe report`: runs as one page that needs no other file, as CSV and as PDF."""

import csv
import html
import io
import shlex
from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from ...configs.yaml_text import flow_yaml
from ...launch.trust import Allow, check_trusted, named_by_env
from ...storage.drafts import drafts
from ...tracking.provenance import Start
from . import curves, figures
from .curves import Group, Rival, Run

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
    """Writes the `page`, and any CSV `table` and `pdf`: all of them or none."""
    runs = curves.read_runs(paths)
    groups, baselines = curves.group_runs(runs), []
    if functions:  # which play in the runs' environments
        for run in runs:
            check_trusted(run.stored, named_by_env(run.config.evaluation_env), allow)
        baselines = curves.score_baselines(groups, functions)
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
    groups: Sequence[Group], baselines: Sequence[Rival], drawn: Sequence[tuple[str, Figure]]
) -> str:
    runs = [run for group in groups for run in group.runs]
    parts = [_HEAD, f"<p>{curves.METHOD} Lines and bands show the same.</p>"]
    sections = [(title, _svg(figure)) for title, figure in drawn]
    if keys := curves.differing_keys(runs):
        rows = (
            [key, *(flow_yaml(one.runs[0].settings.get(key)) for one in groups)] for key in keys
        )
        heads = ["key", *(group.label for group in groups)]
        sections.append(("Settings that differ", _table(heads, *rows)))
    heads = ["run", "seed", "last return", "best return", "stopped by", "git commit"]
    sections.append(("Runs", _table([*heads, "first command"], *map(_run_row, runs))))
    if notices := [[run.name, notice] for run in runs for notice in run.stored.notices]:
        sections.append(("Files that are not whole", _table(["run", "notice"], *notices)))
    parts.append(_table(*curves.group_table(groups, baselines)))
    parts += [f"<h2>{html.escape(title)}</h2>\n{body}" for title, body in sections]
    return "\n".join(parts) + "\n</html>\n"


def _svg(figure: Figure) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return f"<div><svg{svg.getvalue().partition('<svg')[2]}</div>"


def _run_row(run: Run) -> list[str]:
    start = next(iter(run.stored.starts), Start(command=["-"]))
    commit = start.git.commit[:10] + ", changed" * start.git.changed if start.git else "-"
    scores = map(curves.score_text, (run.last(), run.best()))
    return [run.name, str(run.config.seed), *scores, run.stop_reason, commit, _typed(start.command)]


def _typed(command: list[str]) -> str:
    """A recorded command without its interpreter. A sweep starts its runs by one of its own."""
    ours = [i for i, word in enumerate(command) if Path(word).name in ("qtroupe", "qtroupe.launch")]
    if not ours or ours[0] > _INTERPRETER_WORDS:
        return shlex.join(command)
    typed = ["qtroupe", *command[ours[0] + 1 :]]
    return "qtroupe sweep …" if typed[1:2] == ["carry-on"] else shlex.join(typed)


def _table(heads: Sequence[str], *rows: Sequence[str]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [line("th", heads), *(line("td", row) for row in rows)]
    return "\n".join(["<div><table>", *lines, "</table></div>"])


def _write_csv(groups: Sequence[Group], path: Path) -> None:
    rows = [
        {"run": _no_formula(run.name), "group": _no_formula(group.label), "seed": run.config.seed}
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

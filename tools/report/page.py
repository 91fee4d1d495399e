"""`qtroupe report`: runs as one page that needs no other file, as CSV and as PDF."""

import contextlib
import dataclasses
import html
import io
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from ...configs.yaml_text import flow_yaml
from ...core.errors import ConfigError
from ...launch.trust import Allow, check_trusted, named_by_env
from ...storage.drafts import drafts
from ...storage.files import user_path
from ...tracking.provenance import Start
from . import benchmark, figures, sheets, tables
from .comparison import MARK, Comparison, compare
from .groups import Group, differing_keys
from .outcomes import Scale, Weights, outcomes_of, read_scales, read_sources
from .runs import Run
from .tables import Rival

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
.wide td { white-space: nowrap }
p { color: #555 }
</style>
<h1>qtroupe report</h1>"""
_INTERPRETER_WORDS = 4  # at most, as in `python -u -P -m`


def write_report(
    paths: Sequence[Path],
    page: Path,
    table: Path | None = None,
    pdf: Path | None = None,
    functions: Sequence[str] = (),
    allow: Allow = (),
    *,
    runs_csv: Path | None = None,
    references: Path | Mapping[str, Scale] | None = None,
    weights: Weights = "final",
    mark: float = MARK,
) -> dict[str, Any]:
    """Writes the `page`, and any CSV `table`, `pdf` and `runs_csv`: all of them or none.

    Returns the runs, and a comparison if there are `references`, others' scores or several tasks.
    """
    outputs = [path for path in (page, table, pdf, runs_csv) if path]
    files = [user_path(path).resolve() for path in (*outputs, *paths)]
    for path in [one for one in files[: len(outputs)] if files.count(one) > 1]:
        raise ConfigError(f"{path} is given twice, so the report would overwrite it")
    scales = read_scales(references) if isinstance(references, str | Path) else references
    groups, others = read_sources(paths)
    outcomes, comparison, baselines = outcomes_of(groups, weights, scales) + others, None, []
    if scales is not None or others or len({group.task for group in groups}) > 1:
        comparison = compare(outcomes, scales, mark)
    if functions:  # which play in the runs' environments
        for run in [run for group in groups for run in group.runs]:
            check_trusted(run.stored, named_by_env(run.config.evaluation_env), allow)
        baselines = tables.score_baselines(groups, functions)
    with drafts(*outputs) as written, mpl.rc_context(figures.STYLE):
        draft_of, parts = dict(zip(outputs, written, strict=True)), [_HEAD]
        colours = figures.paint(groups, comparison)
        with PdfPages(draft_of[pdf]) if pdf else contextlib.nullcontext() as pages:
            if comparison:
                drawn = _drawn(figures.draw_comparison(comparison, colours), pages)
                parts += _of_comparison(comparison, weights, drawn)
            if groups:
                parts += ["<h2>Groups</h2>"] * bool(comparison)
                parts += _of_groups(
                    groups, baselines, _drawn(figures.draw(groups, colours, baselines), pages)
                )
        draft_of[page].write_text("\n".join(parts) + "\n</html>\n", "utf-8", errors="replace")
        if table:
            sheets.write_metrics(groups, draft_of[table])
        if runs_csv:
            sheets.write_runs(groups, draft_of[runs_csv])
    compared = comparison and dataclasses.asdict(comparison) | {"weights": weights}
    return {"runs": sheets.run_rows(groups), "comparison": compared}


def _of_comparison(comparison: Comparison, weights: Weights, drawn: Iterator[str]) -> Iterator[str]:
    yield _section(
        f"Scores across tasks, of the {weights} weights",
        _text(benchmark.describe_method(comparison)),
    )
    if comparison.aggregates:
        yield _table(*benchmark.aggregate_table(comparison), wide=True)
    yield from map(_text, comparison.notes)
    yield from drawn
    yield _section("Scores on each task", _table(*benchmark.task_table(comparison)))


def _of_groups(
    groups: Sequence[Group], baselines: Sequence[Rival], drawn: Iterator[str]
) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    method = tables.describe_method(groups)
    yield _text(f"{method} Lines and bands show the same, and each dot is one run's score.")
    yield _table(*tables.group_table(groups, baselines))
    yield from drawn
    if len({group.task for group in groups}) > figures.MOST_IN_DETAIL:
        yield _text(
            f"For losses and health, report on up to {figures.MOST_IN_DETAIL} tasks at once."
        )
    if keys := differing_keys(runs):
        rows = (
            [key, *(flow_yaml(one.runs[0].settings.get(key)) for one in groups)] for key in keys
        )
        yield _section(
            "Settings that differ", _table(["key", *(one.label for one in groups)], *rows)
        )
    names = tables.score_names(runs, chosen=False)
    heads = ["run", "seed", *tables.score_heads(names), "stopped by", "git commit", "first command"]
    yield _section("Runs", _table(heads, *(_run_row(run, names) for run in runs), wide=True))
    if notices := [[run.name, notice] for run in runs for notice in run.stored.notices]:
        yield _section("Files that are not whole", _table(["run", "notice"], *notices))


def _drawn(titled: Iterator[tuple[str, Figure]], pages: PdfPages | None) -> Iterator[str]:
    """Each figure as a section of the page. It also adds them to the PDF."""
    for title, figure in titled:
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
        if pages:
            pages.savefig(figure)
        yield _section(title, f"<div><svg{svg.getvalue().partition('<svg')[2]}</div>")


def _section(title: str, body: str) -> str:
    return f"<h2>{html.escape(title)}</h2>\n{body}"


def _text(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def _run_row(run: Run, names: Sequence[str | None]) -> list[str]:
    start = next(iter(run.stored.starts), Start(command=["-"]))
    commit = start.git.commit[:10] + ", changed" * start.git.changed if start.git else "-"
    scores = map(tables.score_text, tables.scores_of(run, names))
    return [run.name, str(run.config.seed), *scores, run.stop_reason, commit, _typed(start.command)]


def _typed(command: list[str]) -> str:
    """A recorded command without its interpreter. A sweep starts its runs by one of its own."""
    ours = [i for i, word in enumerate(command) if Path(word).name in ("qtroupe", "qtroupe.launch")]
    if not ours or ours[0] > _INTERPRETER_WORDS:
        return shlex.join(command)
    typed = ["qtroupe", *command[ours[0] + 1 :]]
    return "qtroupe sweep …" if typed[1:2] == ["carry-on"] else shlex.join(typed)


def _table(heads: Sequence[str], *rows: Sequence[str], wide: bool = False) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [line("th", heads), *(line("td", row) for row in rows)]
    return "\n".join(
        ['<div><table class="wide">' if wide else "<div><table>", *lines, "</table></div>"]
    )

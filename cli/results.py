"""Commands that show, score and export what a run has made."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ..core.errors import require_extra
from ..storage.drafts import check_output, drafts
from . import terminal
from .arguments import (
    Allowed,
    AsJson,
    EnvOverrides,
    EpisodeCount,
    Epsilon,
    OwnConfig,
    Played,
    PoolWorkers,
    Seed,
)

commands = Typer()


@commands.command()
def status(
    target: Annotated[str, Argument(metavar="RUN_DIR|ADDRESS")],
    key_file: Annotated[str | None, Option(help="The run's keys, for an address.")] = None,
    check: Annotated[
        str | None, Option(metavar="ROLE", help="Fail unless this host's ROLE is ready.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's roles, rates, lag, restarts and bottleneck."""
    from ..tools.status import check_health, fetch_status, format_status

    report = fetch_status(target, key_file)
    print(json.dumps(report) if as_json else format_status(report))
    if check:
        check_health(report, check)


@commands.command("eval")
def evaluate(
    run_dir: Annotated[Path, Argument(help="A run folder, a policy file, or a sweep's folder.")],
    overrides: EnvOverrides = [],
    config: OwnConfig = None,
    episodes: EpisodeCount = 100,
    seed: Seed = 0,
    epsilon: Epsilon = 0.0,
    workers: PoolWorkers = 0,
    baseline: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="A function to play the same episodes.")
    ] = None,
    allow: Allowed = [],
    as_json: AsJson = False,
) -> None:
    """Play a run's best policy, and print its mean return and its figures from info."""
    from ..tools import evaluation
    from ..tools.evaluation import PlayRequest

    show = terminal.printer(as_json)
    request = PlayRequest(run_dir, episodes, seed, epsilon, workers, overrides, config, allow)
    if evaluation.holds_sweep(run_dir):
        show(evaluation.evaluate_sweep(request, baseline), evaluation.format_sweep)
        return
    report = evaluation.evaluate_run(request, baseline)
    if cut := report["cut_episodes"]:
        print(f"cut {cut} episodes that did not end (evaluation.max_steps)", file=sys.stderr)
    show(report, evaluation.format_evaluation)


@commands.command()
def report(
    run_dirs: Annotated[
        list[Path],
        Argument(metavar="RUN_DIR...", help="Runs, their folders, or CSV files of others' scores."),
    ],
    output: Annotated[Path, Option(help="The page.")] = Path("report.html"),
    csv: Annotated[Path | None, Option(help="Also write every metric here.")] = None,
    runs_csv: Annotated[
        Path | None, Option(help="Also write a row for each run here, with its settings.")
    ] = None,
    pdf: Annotated[Path | None, Option(help="Also write the figures here, one a page.")] = None,
    baseline: Annotated[
        list[str], Option(metavar="MODULE:NAME", help="A function to score as a line. Repeatable.")
    ] = [],
    references: Annotated[
        Path | None, Option(help="A YAML file of each task's random and reference score.")
    ] = None,
    weights: Annotated[
        str, Option(metavar="final|best", help="Whose scores to compare across tasks.")
    ] = "final",
    mark: Annotated[float, Option(help="The normalised score to reach.")] = 0.9,
    allow: Allowed = [],
    as_json: AsJson = False,
) -> None:
    """Compare runs on one HTML page: curves, groups over seeds, scores across tasks and health."""
    require_extra("report", "report", "matplotlib")
    output = check_output("--output", output, ".html")
    csv = csv and check_output("--csv", csv, ".csv")
    pdf = pdf and check_output("--pdf", pdf, ".pdf")
    runs_csv = runs_csv and check_output("--runs-csv", runs_csv, ".csv")
    from ..tools.report.page import write_report

    show, options = (
        terminal.printer(as_json),
        {"references": references, "weights": weights, "mark": mark},
    )
    found = write_report(run_dirs, output, csv, pdf, baseline, allow, runs_csv=runs_csv, **options)
    written = ", ".join(str(path) for path in (output, csv, runs_csv, pdf) if path)
    show(found, lambda _: f"wrote {written}")


@commands.command()
def video(
    run_dir: Played,
    overrides: EnvOverrides = [],
    config: OwnConfig = None,
    output: Annotated[
        Path | None, Option(help="An .mp4 or .gif. Default: video.mp4 in the run.")
    ] = None,
    episodes: EpisodeCount = 1,
    seed: Seed = 0,
    epsilon: Epsilon = 0.0,
    fps: Annotated[int | None, Option(min=1, max=1000, help="Default: the environment's.")] = None,
    allow: Allowed = [],
    as_json: AsJson = False,
) -> None:
    """Film a run's best policy."""
    require_extra("video", "report", "imageio_ffmpeg")
    from ..tools.evaluation import PlayRequest
    from ..tools.video import format_video, record_video

    show = terminal.printer(as_json)
    request = PlayRequest(run_dir, episodes, seed, epsilon, 0, overrides, config, allow)
    path = check_output("--output", output or request.home / "video.mp4", ".mp4", ".gif")
    show(record_video(request, path, fps), format_video)


@commands.command()
def export(
    run_dir: Played,
    output: Annotated[Path | None, Option(help="Default: policy.onnx in the run.")] = None,
    config: OwnConfig = None,
    allow: Allowed = [],
) -> None:
    """Write a run's best policy as ONNX, with its recurrent state and action mask."""
    require_extra("export", "onnx", "onnx", "onnxscript")
    from ..tools.evaluation import PlayRequest

    request = PlayRequest(run_dir, source=config, allow=allow)
    path = check_output("--output", output or request.home / "policy.onnx", ".onnx")
    runner = request.policy
    from ..agents.policy.export import export_onnx

    with drafts(path) as (draft,):
        graph = export_onnx(runner, draft)
    print(f"wrote {path}")
    for name, form in graph["inputs"].items():
        print(f"input {name}: {form}")
    print("outputs", ", ".join(graph["outputs"]))
    if runner.algorithm.stochastic:
        print("The graph draws its action from the probabilities, anew at each call.")


@commands.command()
def collect(
    run_dir: Played,
    overrides: EnvOverrides = [],
    config: OwnConfig = None,
    dataset: Annotated[
        str | None, Option(help="Its id. Default: qtroupe/RUN-vN, with the first free N.")
    ] = None,
    episodes: EpisodeCount = 100,
    seed: Seed = 0,
    epsilon: Epsilon = 0.0,
    workers: PoolWorkers = 0,
    allow: Allowed = [],
    as_json: AsJson = False,
) -> None:
    """Write episodes of a run's best policy as a Minari dataset, for offline RL."""
    from ..tools.dataset import collect_dataset, format_dataset
    from ..tools.evaluation import PlayRequest

    show = terminal.printer(as_json)
    request = PlayRequest(run_dir, episodes, seed, epsilon, workers, overrides, config, allow)
    show(collect_dataset(request, dataset), format_dataset)

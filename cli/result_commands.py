"""The commands that work on finished runs."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import ConfigError
from ..core.readable import readable
from ..storage.drafts import drafts
from ..tools.outputs import check_output, require_extra
from .arguments import Allowed, AsJson, keep_stdout
from .formatting import format_crossplay, format_evaluation
from .sweep_formatting import format_sweep

app = typer.Typer()

Played = Annotated[Path, typer.Argument(help="A run folder, or a policy file.")]
EnvOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as env.kwargs.size=8.")
]
OwnConfig = Annotated[
    str | None, typer.Option(help="A preset or a YAML file, for a policy outside its run.")
]
EpisodeCount = Annotated[int, typer.Option(min=1, max=10**6)]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 2 * 10**6, help="Episode i gets seed + i.")]
Epsilon = Annotated[float, typer.Option(min=0, max=1, help="Chance of a random action.")]
PoolWorkers = Annotated[int, typer.Option(min=0, max=1024, help="Step environments in a pool.")]


@app.command()
def collect(
    run_dir: Played,
    overrides: EnvOverrides = None,
    config: OwnConfig = None,
    dataset: Annotated[
        str | None, typer.Option(help="Its id. Default: qtroupe/RUN-vN, with the first free N.")
    ] = None,
    episodes: EpisodeCount = 100,
    seed: Seed = 0,
    epsilon: Epsilon = 0.0,
    workers: PoolWorkers = 0,
    allow: Allowed = None,
    as_json: AsJson = False,
) -> None:
    """Write episodes of a run's best policy as a Minari dataset, for offline RL."""
    from ..tools.dataset import collect_dataset
    from ..tools.evaluation import PlayRequest

    output = keep_stdout()
    request = PlayRequest(
        run_dir, episodes, seed, epsilon, workers, overrides or [], config, allow or []
    )
    report = collect_dataset(request, dataset)
    text = (
        "wrote {episodes} episodes ({steps:,} steps, mean return {mean}) to {path}. "
        "Read them with minari.load_dataset({dataset!r})."
    )
    text = text.format(**report, mean=readable(report["mean_return"]))
    print(json.dumps(report) if as_json else text, file=output, flush=True)


@app.command("eval")
def evaluate(
    run_dir: Annotated[
        Path, typer.Argument(help="A run folder, a policy file, or a sweep's folder.")
    ],
    overrides: EnvOverrides = None,
    config: OwnConfig = None,
    episodes: EpisodeCount = 100,
    seed: Seed = 0,
    epsilon: Epsilon = 0.0,
    workers: PoolWorkers = 0,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="A function to play the same episodes."),
    ] = None,
    allow: Allowed = None,
    as_json: AsJson = False,
) -> None:
    """Play a run's best policy, and print its mean return and its figures from info."""
    from ..tools.evaluation import PlayRequest, evaluate_run, evaluate_sweep, holds_sweep

    output = keep_stdout()
    request = PlayRequest(
        run_dir, episodes, seed, epsilon, workers, overrides or [], config, allow or []
    )
    if holds_sweep(run_dir):
        table = evaluate_sweep(request, baseline)
        print(json.dumps(table) if as_json else format_sweep(table), file=output, flush=True)
        return
    report = evaluate_run(request, baseline)
    if report["cut_episodes"]:
        cut = f"cut {report['cut_episodes']} episodes that did not end (evaluation.max_steps)"
        print(cut, file=sys.stderr)
    print(json.dumps(report) if as_json else format_evaluation(report), file=output, flush=True)


@app.command()
def crossplay(
    run_dirs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_DIR...", help="Run folders, or policy files in them."),
    ],
    episodes: EpisodeCount = 1000,
    seed: Seed = 0,
    heat_map: Annotated[Path, typer.Option(help="A .png, .svg or .pdf.")] = Path("crossplay.png"),
    workers: PoolWorkers = 0,
    allow: Allowed = None,
    as_json: AsJson = False,
) -> None:
    """Pair separately trained policies of one game in every seat, for a table and a heat map."""
    from ..tools import crossplay as pairs
    from ..tools.evaluation import PlayRequest

    if len(run_dirs) < 2:
        raise ConfigError("crossplay needs two runs or more. For one, use `qtroupe eval`.")
    require_extra("crossplay", "multiplayer", "matplotlib")
    output, heat_map = keep_stdout(), check_output("--heat-map", heat_map, ".png", ".svg", ".pdf")
    requests = [PlayRequest(one, episodes, seed, 0, workers, allow=allow or []) for one in run_dirs]
    report = pairs.crossplay(requests)
    text = json.dumps(report) if as_json else format_crossplay(report)
    print(text, file=output, flush=True)
    pairs.draw_heat_map(report, heat_map)
    print(f"wrote {heat_map}", file=sys.stderr)


@app.command()
def report(
    run_dirs: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="Runs, or folders of runs.")
    ],
    output: Annotated[Path, typer.Option(help="The page.")] = Path("report.html"),
    csv: Annotated[Path | None, typer.Option(help="Also write every metric here.")] = None,
    pdf: Annotated[
        Path | None, typer.Option(help="Also write the figures here, one a page.")
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="A function to score as a line. Repeatable."),
    ] = None,
    allow: Allowed = None,
) -> None:
    """Compare runs on one HTML page: curves, groups over seeds, settings and health."""
    require_extra("report", "report", "matplotlib")
    from ..tools.report.page import write_report

    output = check_output("--output", output, ".html")
    csv, pdf = (
        csv and check_output("--csv", csv, ".csv"),
        pdf and check_output("--pdf", pdf, ".pdf"),
    )
    write_report(run_dirs, output, csv, pdf, baseline or [], allow or [])
    print("wrote", ", ".join(str(path) for path in (output, csv, pdf) if path))


@app.command()
def video(
    run_dir: Played,
    overrides: EnvOverrides = None,
    config: OwnConfig = None,
    output: Annotated[
        Path | None, typer.Option(help="An .mp4 or .gif. Default: video.mp4 in the run.")
    ] = None,
    episodes: EpisodeCount = 1,
    seed: Seed = 0,
    epsilon: Epsilon = 0.0,
    fps: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Default: the environment's.")
    ] = None,
    allow: Allowed = None,
    as_json: AsJson = False,
) -> None:
    """Film a run's best policy."""
    require_extra("video", "report", "imageio_ffmpeg")
    from ..tools.evaluation import PlayRequest
    from ..tools.video import record_video

    request = PlayRequest(run_dir, episodes, seed, epsilon, 0, overrides or [], config, allow or [])
    stdout = keep_stdout()
    request.read_config()
    path = check_output("--output", output or request.folder.path / "video.mp4", ".mp4", ".gif")
    film = record_video(request, path, fps)
    text = "wrote {frames:,} frames to {path}. The returns were {returns}."
    print(json.dumps(film) if as_json else text.format(**film), file=stdout, flush=True)


@app.command()
def export(
    run_dir: Played,
    output: Annotated[Path | None, typer.Option(help="Default: policy.onnx in the run.")] = None,
    config: OwnConfig = None,
    allow: Allowed = None,
) -> None:
    """Write a run's best policy as ONNX, with its recurrent state and action mask."""
    require_extra("export", "onnx", "onnx", "onnxscript")
    from ..tools.evaluation import PlayRequest

    request = PlayRequest(run_dir, 1, 0, 0, source=config, allow=allow or [])
    settings = request.read_config(plays=False)
    path = check_output("--output", output or request.folder.path / "policy.onnx", ".onnx")
    runner = request.load(settings)
    from ..agents.policy.export import export_onnx

    with drafts(path) as (draft,):
        graph = export_onnx(runner, draft)
    print(f"wrote {path}")
    for name, form in graph["inputs"].items():
        print(f"input {name}: {form}")
    print("outputs", ", ".join(graph["outputs"]))

"""The `qtroupe` command. Each command imports what it needs, so that help and errors are quick."""

import contextlib
import faulthandler
import io
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Context, Exit, Option, Typer

from ..core.errors import ConfigError, RunError, require_extra
from ..launch.forks import open_forks
from ..processes.interrupts import Interrupts
from ..processes.machine import start_with_one_thread
from ..processes.own_process import exit_despite_threads, gc_paused, own_process
from ..processes.user_code import take_arguments
from ..storage.drafts import check_output, drafts

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A preset's name or a YAML path.")]
Overrides = Annotated[
    list[str], Argument(metavar="[KEY=VALUE]...", help="Such as learner.lr=1e-3.")
]
RunDir = Annotated[Path | None, Option(help="The run's folder. Default: a new one in runs/.")]
Allowed = Annotated[
    list[str],
    Option(metavar="MODULE", help="Let a run from someone else call its code. Repeatable."),
]
Inline = Annotated[bool, Option("--inline", help="Step all roles in this process.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Check and prepare, but start or submit nothing.")
]
Sbatch = Annotated[
    list[str], Option(metavar="OPTION", help="As in --sbatch=--mem=32G. Repeatable.")
]

Played = Annotated[Path, Argument(help="A run folder, or a policy file.")]
EnvOverrides = Annotated[
    list[str], Argument(metavar="[KEY=VALUE]...", help="Such as env.kwargs.size=8.")
]
OwnConfig = Annotated[str | None, Option(help="A preset or a file, for a policy outside its run.")]
EpisodeCount = Annotated[int, Option(min=1, max=10**6)]
Seed = Annotated[int, Option(min=0, max=2**32 - 2 * 10**6, help="Episode i gets seed + i.")]
Epsilon = Annotated[float, Option(min=0, max=1, help="Chance of a random action.")]
PoolWorkers = Annotated[int, Option(min=0, max=1024, help="Step environments in a pool.")]

_ROLES = {
    "replay": "Run the replay server of a coordinator's run.",
    "learner": "Run the learner of a coordinator's run.",
    "relay": "Run a relay of the weights, for a run with many actors.",
    "inference": "Run an inference server of a run with actors.inference=remote.",
    "actor": "Run one actor of a coordinator's run.",
    "evaluator": "Run the evaluator of a coordinator's run.",
}

app = Typer(
    help="Train Ape-X, R2D2, PPO or your own algorithm with actor, replay and learner processes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _printer(as_json: bool) -> Callable[[Any, Callable[[Any], str]], None]:
    """Keeps standard output for the function that it returns, which prints a command's result.

    All else goes to standard error, so what environments print, from C too, cannot get into it.
    """
    output = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    return lambda result, as_text: print(
        json.dumps(result) if as_json else as_text(result), file=output, flush=True
    )


@app.callback(invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
def _options(
    context: Context,
    version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"qtroupe {metadata.version('qtroupe')}")
        raise Exit
    if not context.invoked_subcommand:
        context.fail("Missing command.")


@app.command()
def train(
    config: ConfigName, overrides: Overrides = [], run_dir: RunDir = None, inline: Inline = False
) -> None:
    """Train on this machine, with a process for each role."""
    with open_forks(start=not inline):
        with gc_paused():
            from ..launch import training

        training.train(config, overrides, run_dir=run_dir, inline=inline)


@app.command()
def resume(
    run_dir: Annotated[Path, Argument(help="A run folder.")],
    overrides: Overrides = [],
    inline: Inline = False,
    allow: Allowed = [],
) -> None:
    """Go on with a run from its checkpoint and replay snapshot."""
    with open_forks(start=not inline):
        from ..launch import training

        training.resume(run_dir, overrides, inline=inline, allow=allow)


@app.command("carry-on", hidden=True)
def carry_on(config: Path, run_dir: Path, inline: Inline = False) -> None:
    """One run of a sweep."""
    from ..launch import training
    from ..tracking.resumption import open_place
    from ..tracking.run_folder import RunFolder

    folder = RunFolder(run_dir)
    training.carry_on(open_place(config, [], folder)[0], folder, inline)


@app.command()
def sweep(
    config: ConfigName,
    sweep_dir: Annotated[Path, Option(help="Holds a folder for each run.")],
    overrides: Overrides = [],
    grid: Annotated[list[str], Option(metavar="KEY=A,B", help="Values to try. Repeatable.")] = [],
    variant: Annotated[
        list[str], Option(metavar="LABEL={…}", help="Settings to compare. Repeatable.")
    ] = [],
    variants: Annotated[Path | None, Option(help="A YAML file of settings by label.")] = None,
    task: Annotated[
        list[str], Option(metavar="NAME={…}", help="An environment's settings. Repeatable.")
    ] = [],
    tasks: Annotated[Path | None, Option(help="A YAML file of settings by name.")] = None,
    seeds: Annotated[int, Option(min=1, help="Runs for each combination.")] = 1,
    jobs: Annotated[int | None, Option(min=1, help="Runs at once. Default: all that fit.")] = None,
    inline: Inline = False,
    slurm: Annotated[bool, Option("--slurm", help="Submit the runs as a job array.")] = False,
    sbatch: Sbatch = [],
    dry_run: DryRun = False,
    allow: Allowed = [],
) -> None:
    """Train each task, variant, point of a grid and seed. The same command goes on with them."""
    from ..launch.progress import outliving_the_reader
    from ..launch.slurm.submit import check_sbatch, submit_array
    from ..launch.sweep import plan_sweep, prepare, read_list, run_trials, taking_over
    from ..tools.report.tables import format_groups

    def print_groups() -> None:
        if paths := [trial.folder.path for trial in planned if trial.folder.holds_run()]:
            with outliving_the_reader():
                print(format_groups(paths), flush=True)

    if sbatch and not slurm:
        raise ConfigError("--sbatch: needs --slurm")
    check_sbatch(sbatch, dry_run or not slurm)
    lists = read_list("task", tasks, task), read_list("variant", variants, variant)
    planned = plan_sweep(config, overrides, grid, seeds, sweep_dir, allow, *lists)
    bytes_each = prepare(planned, inline)
    if not (trials := [trial for trial in planned if not trial.is_finished]):
        print("every run has finished")
        print_groups()
    elif slurm:
        with taking_over(trials):
            submit_array(trials, inline, jobs, sbatch, dry_run)
    elif dry_run:
        print(*(trial.name for trial in trials), sep="\n")
    else:
        with taking_over(trials):
            try:
                run_trials(trials, inline, jobs, bytes_each)
            except RunError:
                print_groups()
                raise
        print_groups()


@app.command()
def presets() -> None:
    """List the presets."""
    from ..configs.loading import describe_presets

    for name, text in describe_presets().items():
        print(f"{name:24}{text}")


@app.command()
def init(
    file: Annotated[Path, Argument(help="The config to write, such as my.yaml.")],
    overrides: Overrides = [],
    preset: Annotated[str | None, Option(help="Start from this preset or file.")] = None,
) -> None:
    """Write a config with every key and its meaning, and a JSON Schema for editors."""
    from ..tools.scaffold import SCHEMA, write_config

    write_config(check_output("FILE", file, ".yaml", ".yml"), preset, overrides)
    print(f"wrote {file} and {SCHEMA}. Try it with `qtroupe check {file}`.")


@app.command()
def check(config: ConfigName, overrides: Overrides = [], as_json: AsJson = False) -> None:
    """Try the environment and one update, and show spaces, network, memory and likely mistakes."""
    from ..tools.check import check, format_check

    show = _printer(as_json)
    show(check(config, overrides), format_check)


@app.command()
def profile(
    config: ConfigName,
    overrides: Overrides = [],
    seconds: Annotated[float, Option(help="How long to measure, once it trains.")] = 10.0,
    as_json: AsJson = False,
) -> None:
    """Run briefly, show where each role's time goes, and suggest what would speed it up."""
    from ..tools.profile import format_profile, profile

    show = _printer(as_json)
    show(profile(config, overrides, seconds), format_profile)


@app.command()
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


@app.command()
def keygen(file: Annotated[Path, Argument()] = Path("qtroupe.key")) -> None:
    """Make the key file that all roles of a cluster share."""
    from ..protocol.keys import hide_from_git, write_keys

    write_keys(file)
    hide_from_git(file)
    print(f"wrote {file}. Copy it to each host, and set cluster.key_file to its path.")


@app.command()
def slurm(
    context: Context,
    config: ConfigName,
    overrides: Overrides = [],
    run_dir: RunDir = None,
    partition: Annotated[str | None, Option(help="The partition.")] = None,
    account: Annotated[str | None, Option(help="The account to charge.")] = None,
    time: Annotated[str | None, Option(help="The time limit between requeues.")] = None,
    nodes: Annotated[str | None, Option(help="How many nodes.")] = None,
    gpus_per_node: Annotated[str | None, Option(help="GPUs on each node, for learners.")] = None,
    cpus_per_task: Annotated[str | None, Option(help="CPUs for each role.")] = None,
    job_name: Annotated[str | None, Option(help="The job's name.")] = None,
    sbatch: Sbatch = [],
    save_seconds: Annotated[
        int, Option(min=1, max=65535, help="Save this long before the time limit.")
    ] = 120,
    dry_run: DryRun = False,
    allow: Allowed = [],
) -> None:
    """Submit a run as a Slurm job, which saves and requeues at pre-emption or its time limit."""
    from ..launch.slurm.submit import submit

    named = "partition", "account", "time", "nodes", "gpus_per_node", "cpus_per_task", "job_name"
    given = {name.replace("_", "-"): context.params[name] for name in named}
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    submit(config, overrides, run_dir, options + sbatch, save_seconds, dry_run, allow)


@app.command()
def coordinator(
    config: ConfigName, overrides: Overrides = [], run_dir: RunDir = None, allow: Allowed = []
) -> None:
    """Own a run whose other roles are started one by one, and meet at cluster.coordinator."""
    with open_forks():
        from ..launch.training import coordinate

        coordinate(config, overrides, run_dir, allow)


def _run_role(
    context: Context,
    config: ConfigName,
    overrides: Overrides = [],
    run_dir: Annotated[Path | None, Option(help="A folder for its log and state.")] = None,
    index: Annotated[int | None, Option(min=0, help="Its slot. Default: a free one.")] = None,
) -> None:
    with gc_paused():
        from ..launch.role_process import run_by_hand

    run_by_hand(cast(Any, context.info_name), config, overrides, run_dir, index)


for _role, _description in _ROLES.items():
    app.command(_role, help=_description)(_run_role)


@app.command()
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

    show = _printer(as_json)
    request = PlayRequest(run_dir, episodes, seed, epsilon, workers, overrides, config, allow)
    show(collect_dataset(request, dataset), format_dataset)


@app.command("eval")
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

    show = _printer(as_json)
    request = PlayRequest(run_dir, episodes, seed, epsilon, workers, overrides, config, allow)
    if evaluation.holds_sweep(run_dir):
        show(evaluation.evaluate_sweep(request, baseline), evaluation.format_sweep)
        return
    report = evaluation.evaluate_run(request, baseline)
    if cut := report["cut_episodes"]:
        print(f"cut {cut} episodes that did not end (evaluation.max_steps)", file=sys.stderr)
    show(report, evaluation.format_evaluation)


@app.command()
def crossplay(
    run_dirs: Annotated[list[Path], Argument(metavar="RUN_DIR...", help="Runs, or policy files.")],
    episodes: EpisodeCount = 1000,
    seed: Seed = 0,
    heat_map: Annotated[Path, Option(help="A .png, .svg or .pdf.")] = Path("crossplay.png"),
    workers: PoolWorkers = 0,
    allow: Allowed = [],
    as_json: AsJson = False,
) -> None:
    """Pair separately trained policies of one game in every seat, for a table and a heat map."""
    from ..tools import crossplay as pairs
    from ..tools.evaluation import PlayRequest

    if len(run_dirs) < 2:
        raise ConfigError("crossplay needs two runs or more. For one, use `qtroupe eval`.")
    require_extra("crossplay", "multiplayer", "matplotlib")
    show, heat_map = _printer(as_json), check_output("--heat-map", heat_map, ".png", ".svg", ".pdf")
    requests = [PlayRequest(one, episodes, seed, 0, workers, allow=allow) for one in run_dirs]
    report = pairs.crossplay(requests)
    show(report, pairs.format_crossplay)
    pairs.draw_heat_map(report, heat_map)
    print(f"wrote {heat_map}", file=sys.stderr)


@app.command()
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

    show, options = _printer(as_json), {"references": references, "weights": weights, "mark": mark}
    found = write_report(run_dirs, output, csv, pdf, baseline, allow, runs_csv=runs_csv, **options)
    written = ", ".join(str(path) for path in (output, csv, runs_csv, pdf) if path)
    show(found, lambda _: f"wrote {written}")


@app.command()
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
    from ..tools.video import record_video

    show = _printer(as_json)
    request = PlayRequest(run_dir, episodes, seed, epsilon, 0, overrides, config, allow)
    path = check_output("--output", output or request.home / "video.mp4", ".mp4", ".gif")
    text = "wrote {frames:,} frames to {path}. The returns were {returns}."
    show(record_video(request, path, fps), text.format_map)


@app.command()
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


def main() -> None:
    """Exit status: 0 finished, 1 the run failed, 2 bad usage or config, 130 interrupted."""
    start_with_one_thread()
    own_process()
    faulthandler.enable(2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a user's letters
    status, interrupts = 0, Interrupts()
    try:
        # So that every command tidies up after SIGTERM and SIGHUP, as it does after Ctrl-C.
        with interrupts, interrupts.at_once():
            try:
                app(take_arguments(), prog_name="qtroupe")
            finally:
                if interrupts.caught:
                    interrupts.ignore_for_good()
    except (ConfigError, RunError) as error:
        status = 2 if isinstance(error, ConfigError) else 1
        with contextlib.suppress(OSError):  # the terminal may have closed
            print(f"error: {error}", file=sys.stderr)
    except SystemExit as end:
        if not isinstance(status := end.code or 0, int):
            raise
    exit_despite_threads(status)
    sys.exit(status)

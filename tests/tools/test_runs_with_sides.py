"""What the commands say about a run whose game has opposed sides."""

import contextlib
import io
import json
from unittest import mock

import pytest
from support.sides import SMALL, as_arguments, bids, untrained

from qtroupe.core.readable import readable
from qtroupe.launch import ConfigError, train
from qtroupe.tools import evaluation
from qtroupe.tools.check import check, format_check
from qtroupe.tools.evaluation import PlayRequest
from qtroupe.tools.report.page import write_report
from qtroupe.tools.report.tables import format_groups
from qtroupe.tools.status import fetch_status, format_status
from qtroupe.tools.video import format_video, record_video

pytestmark = pytest.mark.usefixtures("brief_probes")
SHARES_RUN = pytest.mark.xdist_group("sides")
SHORT = {"evaluation": {"episodes": 8, "envs": 8, "every": 300}, "stop": {"env_steps": 900}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its summary, and what it printed."""
    folder, settings = tmp_path_factory.mktemp("sweep"), SMALL | SHORT | {"env.id": "kuhn_poker"}
    with (
        contextlib.redirect_stdout(output := io.StringIO()),
        mock.patch("qtroupe.launch.progress._LINE_SECONDS", 0),
    ):
        summary = train("self-play", settings, run_dir=folder / "seed=0", inline=True)
    return summary, output.getvalue()


@SHARES_RUN
def test_progress_and_status_lead_with_nash_conv(run):
    summary, printed = run
    assert "train return" not in printed
    assert any(
        "| nash_conv: 0." in line and "| return against random: " in line
        for line in printed.splitlines()
    )
    best = f"best policy nash_conv {readable(summary.eval_metric)} (return "
    ended = fetch_status(str(summary.run_dir), None)
    assert best in printed and best in format_status(ended)
    latest = {"eval_return": 0.25, "info/nash_conv": 0.5, "env_steps": 9, "age_seconds": 1}
    live = {"bottleneck": None, "missing": {}, "awaited": {}, "latest_evaluation": latest}
    text = format_status(ended | live | {"train_return": 0.0})
    assert "latest score nash_conv 0.5 (return 0.25 against random)" in text
    assert best in text and "train return" not in text


@SHARES_RUN
def test_eval_names_its_opponents_and_gives_the_runs_nash_conv(run):
    summary, names = run[0], ["random", "known_players:lowest"]
    request = PlayRequest(summary.run_dir, 40, overrides=[f"evaluation.opponents={names}"])
    report = evaluation.evaluate_run(request)
    assert report["nash_conv"] == pytest.approx(summary.eval_metric)
    assert report["won_share"] == sum(one > 0 for one in report["returns"]) / 40
    first, second, *_ = evaluation.format_evaluation(report).splitlines()
    assert first.startswith("NashConv 0.") and "against random, known_players:lowest" in second
    assert "% won, 0.0% drawn and " in second
    for distinct in (4, 5):  # which each of two sides against each of two opponents may repeat
        text = evaluation.format_evaluation(report | {"distinct_episodes": distinct})
        assert ("distinct" in text) == (distinct == 4)
    swept = evaluation.evaluate_sweep(PlayRequest(summary.run_dir.parent, 4))
    text = evaluation.format_sweep(swept)
    assert text.split()[:3] == ["run", "nash_conv", "mean"] and "are against random" in text
    with pytest.raises(ConfigError, match=r"--baseline.*qtroupe match"):
        evaluation.evaluate_run(request, names[1])


@SHARES_RUN
@pytest.mark.slow
def test_a_sweeps_run_is_a_player_and_no_override(run, commands):
    assert format_groups([run[0].run_dir]).split()[:4] == ["group", "runs", "last", "nash_conv"]
    (commands.folder / "seed=0").symlink_to(run[0].run_dir)
    result = commands.invoke(
        "match", "seed=0", "seed=0/last.safetensors", "random", "evaluation.max_steps=9", "--json"
    )
    assert json.loads(result.stdout)["games"][0] == [0, 200, 200]


@SHARES_RUN
@pytest.mark.slow
def test_a_report_leads_with_nash_conv(run, tmp_path):
    write_report([run[0].run_dir], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("<h2>nash_conv on kuhn_poker") < page.index("<h2>Return on kuhn_poker")
    assert ">return against random<" in page and "while exploring" not in page


def test_check_shows_the_sides_and_warns_of_nothing():
    report = check("self-play", SMALL | bids(edge=20))
    assert report["warnings"] == [] and report["players"] == 2
    assert report["sides"]["random_returns"] == pytest.approx({"north": 10, "east": -10}, abs=0.2)
    text = format_check(json.loads(json.dumps(report)))
    for line in (
        "sides: north against east",
        "networks: one for north; one for east",
        "the policy draws its moves",
        "scored by: rating",
    ):
        assert line in text


@pytest.mark.slow
def test_a_video_gives_each_seats_return(tmp_path):
    file, overrides = untrained(tmp_path, game := bids(edge=20)), as_arguments(game)
    request = PlayRequest(file, 1, overrides=overrides, source="self-play")
    report = record_video(request, tmp_path / "film.gif", None)
    (returns,) = report["seat_returns"]
    assert 9 <= returns["north"] == -returns["east"] <= 11 and "north" in format_video(report)

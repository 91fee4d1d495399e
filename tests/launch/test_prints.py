"""What the user's code prints reaches the terminal, with the name of the role that ran it."""

import json
import os
import pty
import re

import pytest
from support.small_runs import QUICK

CHATTY = """
from known_envs import Forever
from qtroupe.agents import ApeX

class Chatty(Forever):
    def __init__(self):
        super().__init__()
        print("the [bold]simulator is up")

class Talkative(ApeX):
    def loss(self, *arguments):
        if not hasattr(Talkative, "spoke"):
            Talkative.spoke = print("the first loss")
        return super().loss(*arguments)
"""


def chatty_config(commands):
    (commands.folder / "chatty.py").write_text(CHATTY)
    env = {"id": "chatty:Chatty", "max_episode_steps": 10}
    own = {"env": env, "algorithm": "chatty:Talkative", "actors": {"envs": 2, "workers": 1}}
    return commands.config(QUICK | own)


def test_prints_stand_above_the_panel_and_in_the_logs(commands):
    terminal, theirs = pty.openpty()
    streams = {"stdout": theirs, "stderr": theirs, "variables": {"TERM": "xterm"}}
    arguments = [chatty_config(commands), "stop.env_steps=400", "--run-dir=run"]
    run, screen = commands.fork("train", *arguments, **streams), b""
    os.close(theirs)
    try:
        while True:
            screen += os.read(terminal, 2**16)
    except OSError:  # all that held the terminal have ended
        os.close(terminal)
    assert run.wait() == 0 and b"\x1b[2K" in screen
    # A line printed through the panel follows its erasure. One that garbles it does not.
    lines = re.split(r"\r\n|\x1b\[2K|\x1b\[\?25l", screen.decode())
    for name in ("trial", "actor 0", "evaluator"):
        assert f"[{name}] the [bold]simulator is up" in lines
    assert lines.count("[trial] the first loss") == lines.count("[learner] the first loss") == 1
    assert b"joined the run" not in screen
    log = (commands.run_dir / "logs/actor-0.log").read_text()
    assert log.count("simulator is up\n") == 2 and "joined the run" in log


@pytest.mark.slow
def test_prints_stay_out_of_json(commands):
    at_once = {"qtroupe.tools.profile._SETTLE_SECONDS": 0}
    config = chatty_config(commands)
    done = commands.invoke("profile", config, "--seconds=0.3", "--json", constants=at_once)
    assert json.loads(done.stdout) and "[actor 0] the [bold]simulator is up" in done.stderr

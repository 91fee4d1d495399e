"""The terminal of an inline run, which it shares with the user's prints and with a debugger."""

import os
import pty
import re
import sys
import time

from known_envs import Forever
from support.small_runs import QUICK
from torch import nn

from qtroupe.launch import train


class Chatty(Forever):
    def reset(self, **options):
        print("two\nlines", end="")
        print(" at a reset")
        return super().reset(**options)

    def close(self):
        print("closed", end="", file=sys.stderr)


class Announcing(nn.Identity):
    def forward(self, observation):
        if observation.numel() > 60:
            print("a batch")
        return observation.float()


def test_prints_start_with_the_name_of_their_role(tmp_path, capsys):
    streams = sys.stdout, sys.stderr
    settings = {"env": {"id": Chatty, "max_episode_steps": 10}, "actors.count": 2}
    settings |= {"agent.network.encoder": Announcing, "stop.env_steps": 300}
    train(QUICK, settings, run_dir=tmp_path, inline=True, on_evaluation=lambda _: print("mine"))
    output, errors = (set(text.splitlines()) for text in capsys.readouterr())
    players = ("trial", "actor 0", "actor 1", "evaluator")
    assert {line for line in output if line.endswith(("two", "reset"))} == {
        f"[{name}] {text}" for name in players for text in ("two", "lines at a reset")
    }
    assert {line.partition("closed")[0] for line in errors} == {f"[{name}] " for name in players}
    assert {"[learner] a batch", "mine", "training on cpu"} <= output
    assert (sys.stdout, sys.stderr) == streams


class Stops(Forever):
    steps = 0

    def step(self, action):
        Stops.steps += 1
        if Stops.steps == 3000:
            breakpoint()
        return super().step(action)


def test_a_debuggers_prompt_is_left_alone_and_its_time_does_not_count(commands):
    env = {"id": "test_inline:Stops", "max_episode_steps": 10}
    limits = {"cluster": {"timeout": 1}, "stop": {"env_steps": 4000}, "replay": {"ratio": 1}}
    ours, theirs = pty.openpty()
    process = commands.fork(
        *("train", commands.config(QUICK | limits | {"env": env}), "--inline", "--run-dir", "run"),
        stdin=theirs,
        stdout=theirs,
        variables={"TERM": "xterm", "PYTHONBREAKPOINT": "pdb.set_trace"},
    )
    os.close(theirs)

    def read_until(text):
        screen = b""
        while text not in screen:
            screen += os.read(ours, 65536)
        return screen

    panel, _, prompt = read_until(b"(Pdb) ").rpartition(b"\x1b[?25h")  # which shows the cursor
    assert b"time left" in panel and b"time left" not in prompt
    assert re.search(rb"\x1b\[2K> \S+test_inline.py\(\d+\)step\(\)", prompt)
    prompted_at = time.time()
    time.sleep(1.5)
    os.write(ours, b"p Stops.steps + 1\n")
    assert re.search(rb"\+ 1\r\n3001\r\n\S*\(Pdb\) $", read_until(b"(Pdb) "))
    os.write(ours, b"continue\n")
    paused = time.time() - prompted_at
    assert b"time left" in read_until(b"stopped (env_steps)")
    assert process.wait() == 0
    os.close(ours)
    started, ended = (
        (commands.run_dir / name).stat().st_mtime for name in ("provenance.jsonl", "summary.json")
    )
    assert commands.read("summary.json")["seconds"] < ended - started - paused

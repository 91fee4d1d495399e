"""Runs a peer's script in a virtual environment of its own, since their pins clash with ours."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

FOLDER = Path(sys.prefix, "peers")
_REQUIREMENTS = {
    "reverb": ["dm-reverb[tensorflow]==0.14.0", "tensorflow==2.15.1", "numpy<2"],  # Python 3.11
    "cpprb": ["cpprb==11.0.0"],
    "envpool": ["envpool==1.2.5"],
    "open_spiel": ["open-spiel==2.0.2", "torch==2.13.0", "dm-tree==0.1.10"],
    "sb3": [
        "stable-baselines3==2.9.0",
        "sb3-contrib==2.9.0",
        "torch==2.13.0",
        "gymnasium[box2d,mujoco]==1.4.0",
        "mujoco==4.2.0",
        "ale-py==0.12.1",
        "opencv-python-headless",
        "minigrid==3.3.0",
        "popgym==1.0.7",
        "MinAtar==1.0.15",
        "sbx-rl==0.28.0",
    ],
    "sample_factory": [
        "sample-factory==2.1.1",
        "torch==2.13.0",
        "MinAtar==1.0.15",
        "Box2D==2.3.10",
        "pygame-ce",
    ],
}
# Before a command, for a peer that may listen on every interface: a network of its own.
ISOLATED = ["unshare", "--map-root-user", "--net"]


def python_with(peer: str) -> Path:
    venv, wanted = FOLDER / peer, " ".join(_REQUIREMENTS[peer])
    python, stamp = venv / "bin" / "python", venv / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted} into {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        install = [python, "-m", "pip", "install", "-q", *_REQUIREMENTS[peer]]
        subprocess.run(install, check=True, stdout=sys.stderr)
        stamp.write_text(wanted)
    return python


class Peer:
    """The script prints a line of JSON when it is ready, and one for each line that it reads."""

    def __init__(self, peer: str, *arguments: object, isolated: bool = False) -> None:
        script = Path(__file__).with_name(f"peer_{peer}.py")
        command = [python_with(peer), script, *arguments]
        command = [*ISOLATED, *command] if isolated else command
        self._name = peer
        self._process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.facts: dict[str, float] = self._read()

    def measure(self, seconds: float) -> float:
        print(seconds, file=self._process.stdin, flush=True)
        return self._read()

    def close(self) -> None:
        self._process.communicate(timeout=60)

    def _read(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self._name} ended with status {self._process.wait()}")
        return json.loads(line)

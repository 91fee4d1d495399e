"""`qtroupe video`: films a run's policy."""

import contextlib
import reprlib
import subprocess
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import ConfigError, RunError
from ..core.readable import readable
from ..envs.atari import plays_atari
from ..envs.batched import Step, blame_environment
from ..evaluation.lineups import Lineup
from ..evaluation.rounds import Round, episode_limit, finish
from ..storage.drafts import drafts
from .evaluation import PlayRequest

_LEAST_SIDE = 320  # smaller frames are enlarged by a whole factor
_ATARI_FPS = 60
_FPS = 30


def record_video(request: PlayRequest, path: Path, fps: float | None) -> dict[str, Any]:
    env = request.config.env
    if env.library == "openspiel":
        raise ConfigError(f"video: OpenSpiel draws no pictures of {env.id}")
    atari = plays_atari(env)  # its vector does not render, so we film what the agent sees
    if not atari:
        env = env.model_copy(update={"kwargs": env.kwargs | {"render_mode": "rgb_array"}})
    spec = request.policy.agent.env
    with contextlib.ExitStack() as cleanup:
        try:
            envs = cleanup.enter_context(request.open(request.probe(env), 1, True, env))
        except (ConfigError, RunError) as error:
            with request.open(request.probe(), 1, True):  # raises any fault that has another cause
                raise _refusal(env.id, f"does not start: {_cause(error)}") from None
        single: Any = getattr(envs, "rendered", None)
        if not (atari or single):
            raise ConfigError(f"video: {env.id} has only a vector form")
        usual = _ATARI_FPS / spec.frames_per_step if atari else single.metadata.get("render_fps")
        (draft,) = cleanup.enter_context(drafts(path))
        shape, pipe, episodes, by_seat = None, None, [], []

        def shoot(step: Step) -> None:
            nonlocal shape, pipe
            seen = step.observation[spec.leaves[0].name][0, 0] if atari else _render(env.id, single)
            frame = _as_rgb(env.id, seen)
            if frame.shape != (shape := shape or frame.shape):
                raise RunError(f"the frames changed their shape, from {shape} to {frame.shape}")
            pipe = pipe or cleanup.enter_context(_encoder(draft, frame, fps or usual or _FPS))
            pipe.write(frame.tobytes())

        limit = episode_limit(envs, request.config.evaluation.max_steps)
        for seed in range(request.seed, request.seed + request.episodes):
            round_ = Round(envs, [seed])
            episodes += finish(round_.play(player := request.seat(round_), limit, shoot))
            if spec.sides and isinstance(player, Lineup):
                by_seat.append(dict(zip(spec.sides.names, player.returns[0].tolist(), strict=True)))
    frames = sum(one.length + 1 for one in episodes)
    report = {"path": str(path), "frames": frames, "returns": [one.score for one in episodes]}
    return report | ({"seat_returns": by_seat} if by_seat else {})


def format_video(report: dict[str, Any]) -> str:
    text = "wrote {frames:,} frames to {path}.".format_map(report)
    if "seat_returns" not in report:
        return f"{text} The returns were {report['returns']}."
    games = (
        ", ".join(f"{name} {readable(earned)}" for name, earned in game.items())
        for game in report["seat_returns"]
    )
    return f"{text} The policy played every seat, and the returns were {'; '.join(games)}."


@contextlib.contextmanager
def _encoder(path: Path, first: np.ndarray, fps: float) -> Iterator[Any]:
    """A pipe to ffmpeg for frames like the `first`, so that a long film takes no memory.

    It finishes the film, unless the block fails. Either way, ffmpeg has ended afterwards.
    """
    from imageio_ffmpeg import get_ffmpeg_exe

    height, width, _ = first.shape
    zoom = -(-_LEAST_SIDE // max(height, width))
    options = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i - -vf"
    filters = f"scale=iw*{zoom}:ih*{zoom}:flags=neighbor"
    if path.suffix == ".mp4":  # as browsers want it
        filters += ",pad=ceil(iw/2)*2:ceil(ih/2)*2,format=yuv420p"
    else:
        filters += ",split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
    command = [get_ffmpeg_exe(), *options.split(), filters, path]
    process: Any = subprocess.Popen(command, stdin=subprocess.PIPE)
    try:
        yield process.stdin
        process.communicate()
        if process.returncode:
            raise RunError("ffmpeg could not write the video")  # it has said why
    finally:
        process.kill()
        process.wait()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()


def _render(env_id: str, env: Any) -> Any:
    try:
        with blame_environment(env_id):
            return env.render()
    except (ConfigError, RunError) as error:
        raise _refusal(env_id, f"cannot render: {_cause(error)}") from None


def _refusal(env_id: str, fault: str) -> ConfigError:
    return ConfigError(
        f"video: with render_mode='rgb_array', {env_id} {fault}\n"
        "In that mode, `render` should return a picture: an array of [height, width, 3]."
    )


def _cause(error: Exception) -> str:
    """The environment's own exception and where it was raised, or else our message about it."""
    if not (raised := error.__cause__):
        return str(error)
    place = traceback.extract_tb(raised.__traceback__)[-1]
    text = traceback.format_exception_only(raised)[0].strip()
    return f"{text}, at {place.filename}:{place.lineno}"


def _as_rgb(env_id: str, rendered: Any) -> np.ndarray:
    try:
        frame = np.asarray(rendered)
    except ValueError:  # its parts have several shapes
        frame = np.empty(0)
    if frame.ndim == 2:
        frame = frame[..., None].repeat(3, 2)
    if frame.shape[2:] not in ((3,), (4,)) or not frame.size or frame.dtype.kind not in "buif":
        raise _refusal(env_id, f"renders {reprlib.repr(rendered)}")
    if frame.dtype.kind in "bf" and frame.max() <= 1:  # as MinAtar's
        frame = frame * 255
    return frame[..., :3].astype(np.uint8)

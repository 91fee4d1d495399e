"""`qtroupe video`: films a run's policy."""

import contextlib
import reprlib
import subprocess
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..configs.import_paths import find_user_modules
from ..core.errors import ConfigError, RunError
from ..core.trees import Tree
from ..envs.atari import plays_atari
from ..envs.batched import BatchedEnvs, Options, Seeds, Step, blame_environment
from ..evaluation.rounds import finish
from ..evaluation.scoring import play_episodes
from ..storage.drafts import drafts
from .evaluation import PlayRequest

_LEAST_SIDE = 320  # smaller frames are enlarged by a whole factor
_ATARI_FPS = 60
_FPS = 30
_ADVICE = "In that mode, `render` should return a picture: an array of [height, width, 3]."


class _Filmed(BatchedEnvs):
    """One environment, with a frame for each of its rows."""

    def __init__(self, envs: BatchedEnvs, shoot: Callable[[Step], None]) -> None:
        self.count, self.time_limit = envs.count, envs.time_limit
        self._envs, self._shoot = envs, shoot

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        self._shoot(step := self._envs.reset(seed, options))
        return step

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        self._shoot(step := self._envs.step(envs, actions))
        return step

    def close(self) -> None:
        """The environment is its opener's to close."""


class _Encoder:
    """Frames go straight to ffmpeg, so a long film takes no memory."""

    def __init__(self, path: Path, fps: float) -> None:
        self.frames = 0
        self._path, self._fps = path, fps
        self._process: Any = None

    def add(self, frame: np.ndarray) -> None:
        if not self._process:
            self._start(frame.shape)
        if frame.shape != self._shape:
            raise RunError(f"the frames changed their shape, from {self._shape} to {frame.shape}")
        self._process.stdin.write(frame.tobytes())
        self.frames += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Finishes the film, unless the block failed. Either way, ffmpeg has ended afterwards."""
        if not self._process:
            return
        try:
            if not failure:
                self._process.communicate()
                if self._process.returncode:
                    raise RunError("ffmpeg could not write the video")  # it has said why
        finally:
            self._process.kill()
            self._process.wait()
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()

    def _start(self, shape: tuple[int, ...]) -> None:
        from imageio_ffmpeg import get_ffmpeg_exe

        self._shape, zoom = shape, -(-_LEAST_SIDE // max(shape[:2]))
        source = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {self._fps} -i -"
        filters = f"scale=iw*{zoom}:ih*{zoom}:flags=neighbor"
        if self._path.suffix == ".mp4":  # as browsers want it
            filters += ",pad=ceil(iw/2)*2:ceil(ih/2)*2,format=yuv420p"
        else:
            filters += ",split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
        command = [
            get_ffmpeg_exe(),
            "-v",
            "error",
            "-y",
            *source.split(),
            "-vf",
            filters,
            self._path,
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE)


def record_video(request: PlayRequest, path: Path, fps: float | None) -> dict[str, Any]:
    config = request.read_config()
    spec, env = request.spec, config.env
    if env.library == "openspiel":
        raise ConfigError(f"video: OpenSpiel draws no pictures of {env.id}")
    find_user_modules()
    atari = plays_atari(env)  # its vector does not render, so we film what the agent sees
    if not atari:
        env = env.model_copy(update={"kwargs": env.kwargs | {"render_mode": "rgb_array"}})
    with contextlib.ExitStack() as cleanup:
        opened = request.opened(config.model_copy(update={"env": env}), 1, singly=True)
        try:
            envs, policy, _ = cleanup.enter_context(opened)
        except (ConfigError, RunError) as error:
            with request.opened(config, 1, singly=True):  # raises any fault that has another cause
                pass
            raise ConfigError(
                f"video: {env.id} should take render_mode='rgb_array', but fails with it: "
                f"{_cause(error)}\n{_ADVICE}"
            ) from None
        single: Any = getattr(envs, "rendered", None)
        if not (atari or single):
            raise ConfigError(f"video: {env.id} has only a vector form")
        usual = _ATARI_FPS / spec.frames_per_step if atari else single.metadata.get("render_fps")
        (draft,) = cleanup.enter_context(drafts(path))
        encoder = cleanup.enter_context(_Encoder(draft, fps or usual or _FPS))

        def shoot(step: Step) -> None:
            frame = (
                step.observation[spec.leaves[0].name][0, 0] if atari else _render(env.id, single)
            )
            encoder.add(_as_rgb(env.id, frame))

        options = config.evaluation
        played = finish(
            play_episodes(
                _Filmed(envs, shoot),
                policy,
                request.episodes,
                request.seed,
                request.epsilon,
                options.max_steps,
            )
        )
    return {"path": str(path), "frames": encoder.frames, "returns": played.returns.tolist()}


def _render(env_id: str, env: Any) -> Any:
    try:
        with blame_environment(env_id):
            return env.render()
    except (ConfigError, RunError) as error:
        raise ConfigError(
            f"video: {env_id} was made with render_mode='rgb_array', but cannot render: "
            f"{_cause(error)}\n{_ADVICE}"
        ) from None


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
        raise ConfigError(
            f"video: {env_id} was made with render_mode='rgb_array', but renders "
            f"{reprlib.repr(rendered)}.\n{_ADVICE}"
        )
    if frame.dtype.kind in "bf" and frame.max() <= 1:  # as MinAtar's
        frame = frame * 255
    return frame[..., :3].astype(np.uint8)

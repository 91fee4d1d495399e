"""The pool against `SyncVectorEnv`, and all the ways in which its processes can go wrong."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time

import cloudpickle
import gymnasium as gym
import known_envs
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from known_envs import SPACES, Echo, Faulty, Forever, Spell
from support.commands import alive, until
from support.experience import check_sequences, check_transitions
from support.rig import LISTING, OBSERVATION, Rig, plan_for

from qtroupe.core.errors import ConfigError, CrashError
from qtroupe.envs import EnvPool, EnvPoolError
from qtroupe.envs.opening import open_envs
from qtroupe.envs.pool.channel import Channel
from qtroupe.envs.serial import SerialEnvs

ARRAYS = {name: space for name, space in SPACES.items() if name not in ("sequence", "tree")}
EVERYTHING = spaces.Tuple([spaces.Dict(ARRAYS), spaces.Discrete(2)])
ACTIONS = spaces.Dict(
    push=spaces.Box(-1, 1, (2,)), keys=spaces.Tuple([SPACES["multi"], SPACES["discrete"]])
)
INFO = {"count": int, "place": (np.float32, (2,))}


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), (ours, theirs)


@pytest.mark.parametrize(
    ("observations", "actions", "mode", "workers", "buffers"),
    [
        (EVERYTHING, ACTIONS, "NextStep", 2, 2),
        (EVERYTHING, SPACES["discrete"], "SameStep", 1, 3),
        (SPACES["discrete"], spaces.Box(-1, 1, ()), "SameStep", 2, 1),
    ],
)
@pytest.mark.usefixtures("forked_workers")
def test_the_pool_gives_what_sync_vector_env_gives(
    monkeypatch, observations, actions, mode, workers, buffers
):
    makers = [functools.partial(Echo, observations, actions)] * 5
    plain = SyncVectorEnv(makers, autoreset_mode=mode)
    plain.action_space.seed(0)
    with EnvPool(makers, workers=workers, buffers=buffers, info=INFO, autoreset_mode=mode) as pool:
        assert (pool.observation_space, pool.action_space) == (
            plain.observation_space,
            plain.action_space,
        )
        resets = [
            {"seed": 3},
            {"seed": [9, None, 9, 0, 1], "options": {"count": 50}},
            {"options": {"reset_mask": np.arange(5) % 2 == 0}},
        ]
        for reset in resets:
            ours, theirs = pool.reset(**reset), plain.reset(**reset)
            assert_same(ours[0], theirs[0])
            assert_same(ours[1], theirs[1])
            with monkeypatch.context() as patch:
                patch.setattr(cloudpickle, "dumps", None)  # so nothing can be pickled for a step
                steps = [plain.action_space.sample() for _ in range(15)]
                results = [pool.step(step) for step in steps]  # kept, so they must be copies
            for step, result in zip(steps, results, strict=True):
                assert_same(result, plain.step(step))
            assert any(result[2].any() for result in results)


def test_buffers_step_apart_and_wrappers_work():
    plain = gym.make_vec("Taxi-v4", 4, "sync", max_episode_steps=6)
    rng = np.random.default_rng(0)
    with EnvPool(lambda: gym.make("Taxi-v4", max_episode_steps=6), 4, workers=1, buffers=2) as pool:
        with pytest.raises(gym.error.ResetNeeded):
            pool.send([0, 0])
        pool.reset(seed=1), plain.reset(seed=1)
        for actions in rng.integers(6, size=(20, 4)):
            for buffer, envs in enumerate(pool.buffers):
                pool.send(actions[envs], buffer)
            *wanted, info = plain.step(actions)
            for buffer in (1, 0):
                *got, own = pool.recv(buffer)
                envs = pool.buffers[buffer]
                assert_same(got, [array[envs] for array in wanted])
                assert_same(own["action_mask"], info["action_mask"][envs])

        pool.send([0, 0], 1)
        for misuse in (
            lambda: pool.send([0, 0], 1),
            lambda: pool.recv(0),
            lambda: pool.step([0] * 4),
        ):
            with pytest.raises(EnvPoolError, match="call"):
                misuse()
        with pytest.raises(ValueError, match=r"action has shape \(3,\)"):
            pool.send([0, 0, 0], 0)
        with pytest.raises(TypeError, match="pickle"):  # and the pool stays in step
            pool.reset(options=[{}, {}, {}, {"lock": threading.Lock()}])
        assert_same(pool.reset(seed=2)[0], plain.reset(seed=2)[0])
        assert (
            pool.get_attr("s") == plain.get_attr("s")
            and pool.call("encode", 1, 2, 3, 0) == (152,) * 4
        )
        wrapped = RecordEpisodeStatistics(pool)
        wrapped.reset(seed=0)
        info = [wrapped.step(np.zeros(4, int)) for _ in range(6)][-1][-1]
        assert info["episode"]["r"].tolist() == [-6] * 4

        workers = [psutil.Process(pid) for pid in pool.pids]
        used = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(0.3)
        assert sum(sum(worker.cpu_times()[:2]) for worker in workers) - used < 0.03
    assert not any(map(alive, pool.pids))
    with pytest.raises(EnvPoolError, match="closed"):
        pool.step([0] * 4)


def faulty(fault, **options):
    makers = [functools.partial(Faulty, fault if index == 2 else None, at=2) for index in range(4)]
    pool = EnvPool(makers, workers=1, **options)
    pool.reset()
    pool.step([0] * 4)
    return pool


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)environment 2 raised.*known_envs.py.*ZeroDivisionError: the gearbox fell"),
        ("shape", r"(?s)environment 2 raised.*observation\['speed'\] has shape"),
        ("crash", "environment 2 lost its worker, which was killed"),
        ("hang", r"(?s)environment 2 did not answer within 2 s.*known_envs.py.* in step$"),
        ("segfault", r"(?s)environment 2 lost its worker.*Segmentation.*known_envs.py.* in step"),
    ],
)
def test_a_fault_names_its_environment_and_leaves_no_worker(fault, message):
    pool = faulty(fault, timeout=2)
    with pytest.raises(EnvPoolError, match=message) as caught:
        pool.step([0] * 4)
    assert caught.value.env == 2 and not any(map(alive, pool.pids))


@pytest.mark.usefixtures("forked_workers")
def test_ctrl_c_in_a_hand_over_closes_the_pool(monkeypatch):
    def interrupted(channel):
        receive(channel)
        raise KeyboardInterrupt

    pool, receive = faulty(None), Channel.receive
    monkeypatch.setattr(Channel, "receive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pool.step([0] * 4)
    with pytest.raises(EnvPoolError, match="closed"):
        pool.reset()
    assert not any(map(alive, pool.pids))


@pytest.mark.usefixtures("forked_workers")
def test_close_interrupts_a_wait():
    pool = faulty("hang", timeout=None)
    closer = threading.Timer(0.2, pool.close)
    closer.start()
    with pytest.raises(EnvPoolError, match="closed"):
        pool.step([0] * 4)
    closer.join()
    assert not any(map(alive, pool.pids))


OWNER = """
import ctypes, gymnasium as gym
from qtroupe.envs import EnvPool

class Stuck(gym.Env):  # in a script with no main guard
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        print("stuck", flush=True)
        ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock

pool = EnvPool(Stuck, 1)
print(*pool.pids, flush=True)
pool.reset()
"""


def test_nothing_outlives_a_killed_owner_even_inside_native_code():
    owner = subprocess.Popen([sys.executable, "-Pc", OWNER], stdout=subprocess.PIPE, text=True)
    try:
        worker = int(owner.stdout.readline())
        assert owner.stdout.readline() == "stuck\n"
        (segment,) = [
            one.path for one in psutil.Process(worker).memory_maps() if "/shm/" in one.path
        ]
        assert not os.path.exists(segment)  # noqa: PTH110
    finally:
        owner.kill()
        owner.wait()
    until(lambda: not alive(worker), 10)


SMALL = """
import gymnasium as gym
from qtroupe.envs import EnvPool

class Large(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2**20,)), gym.spaces.Discrete(2)

EnvPool(Large, 2, workers=1)
"""


def test_too_small_a_dev_shm_is_named():
    inside = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "sh",
    ]
    if sys.platform != "linux" or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    result = subprocess.run([*inside, sys.executable, "-Pc", SMALL], capture_output=True, text=True)
    assert "needs 8.0 MiB of shared memory, and /dev/shm has 1.0 MiB free" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        (["Nowhere-v0", 2], {}, "unknown environment"),
        ([Forever], {}, "num_envs"),
        ([[Forever()]], {}, "should be an id, a function"),
        ([Forever, 2], {"buffers": 3}, "buffers: should be from 1 to 2"),
        ([Forever, 4], {"buffers": 2, "workers": 3}, "workers: should be from 1"),
        ([Forever, 2], {"info": ["lives"]}, "numeric dtype"),
        ([functools.partial(Forever, threading.Lock()), 1], {}, "cannot be sent to a worker"),
        ([[Forever, Spell]], {"workers": 1}, "environment 1 has the spaces"),
        ([functools.partial(Echo, SPACES["sequence"], ACTIONS), 1], {}, "has a Sequence space"),
    ],
)
def test_bad_arguments_are_named(arguments, options, reason):
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match=reason):
        EnvPool(*arguments, **options)
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
@pytest.mark.usefixtures("forked_workers")
def test_an_actor_ships_the_same_experience_through_a_pool(transport, algorithm):
    kwargs = {"episodes": [(1, True), (4, False), (9, True)], "masked": True, "start": 2}
    options = LISTING | {"algorithm": algorithm, "actors__envs": 5, "actors__epsilon": 0}
    anchors = []
    for workers in (0, 2):  # the first fills in what the reference needs
        with type(transport)() as own:
            plan = plan_for("Spell", kwargs, **options | {"actors__workers": workers})
            played = dict(known_envs.PLAYED)
            rig = Rig(plan, own)
            rig.act(rig.actor(), 400 if workers else 600)
            rig.envs.close()
            known_envs.PLAYED.update(played if workers else {})
            batch = rig.everything()
        (check_sequences if algorithm == "r2d2" else check_transitions)(plan.config, batch)
        starts = batch.rows[OBSERVATION][plan.layout.max_before, :, 0].tolist()
        anchors.append(sorted(start for start in starts if start[1] < 6))
    assert anchors[0] == anchors[1] and len(anchors[0]) >= 30


@pytest.mark.usefixtures("forked_workers")
def test_a_killed_worker_restarts_its_actor_and_text_is_left_out():
    plan = plan_for("Noise", {"space": "tree"})
    envs = open_envs(plan.config.env, plan.spec, 1, workers=1)
    step, wanted = envs.reset(4), open_envs(plan.config.env, plan.spec, 1).reset(4)
    assert_same(step.observation, wanted.observation)
    until(lambda: envs.cpu_seconds > 0)
    os.kill(envs._pool.pids[0], signal.SIGKILL)
    with pytest.raises(CrashError, match="Noise-v0: environment 0 lost its worker"):
        envs.step(step.envs, step.observation["action_mask"].argmax(-1))


@pytest.mark.usefixtures("forked_workers")
def test_an_empty_info_clears_the_last_and_a_reward_may_be_an_array_of_one():
    class Sparse(Forever):
        informed = False

        def step(self, action):
            self.informed = not self.informed
            return np.ones(1), np.array([2.0]), False, False, {"count": 3} if self.informed else {}

    with EnvPool(Sparse, 1, info=INFO) as pool:
        pool.reset()
        steps = [pool.step([0]) for _ in range(3)]
    assert [(step[1][0], "count" in step[-1]) for step in steps] == [(2, 1), (2, 0), (2, 1)]
    serial = SerialEnvs("Sparse", [Sparse()], plan_for("Forever").spec)
    assert serial.step(serial.reset(0).envs, np.zeros((1, 1), int)).reward == 2

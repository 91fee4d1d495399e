"""Which sides are found in a game, and sides whose spaces cannot be padded to one."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import seated_games as games
from pydantic import TypeAdapter
from support.rig import plan_of

from qtroupe.agents import load_policy
from qtroupe.agents.policy.policy import Policy
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.env import EnvConfig
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import MASK
from qtroupe.core.spec import EnvSpec
from qtroupe.core.teams import SEAT
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.evaluation.contestants import enter
from qtroupe.launch import ConfigError, train

pytestmark = pytest.mark.usefixtures("forked_workers")

FOUR = [f"player_{seat}" for seat in range(4)]
SLOW = pytest.mark.slow


def sides_of(game, sides="auto", **kwargs):
    spiel = game.isidentifier()
    library = "openspiel" if spiel else "pettingzoo"
    return probe_env(EnvConfig(library=library, id=game, kwargs=kwargs, sides=sides), 0).sides


@pytest.mark.parametrize(
    ("names", "winners", "more", "expected"),
    [
        (FOUR, [[0, 2], [1, 3]], {"mortal": 2}, (0, 1, 0, 1)),
        (FOUR, [[0, 1]], {}, (0, 0, 1, 1)),  # one team always wins in random play
        (["north", "east", "south", "west"], [[0, 2], [1, 3]], {}, (0, 1, 0, 1)),
        (["cat_0", "cat_1", "dog_0"], [[0], [1], [2]], {}, (0, 0, 1)),
        (["speaker_0", "listener_0"], [[0, 1], []], {}, (0, 0)),
        # So long that the first sample has one game, with three who lose or win alike.
        (FOUR, [[0], [1], [2], [3]], {"length": 600}, (0, 1, 2, 3)),
        pytest.param(
            FOUR, [[1, 2, 3], [0, 2, 3], [0, 1, 3]], {"length": 600}, (0, 1, 2, 3), marks=SLOW
        ),
    ],
)
def test_sides_follow_names_and_rewards(names, winners, more, expected):
    assert (
        sides_of("seated_games:Lottery", names=names, winners=winners, **more).of_seat == expected
    )


@pytest.mark.parametrize(
    ("game", "expected"),
    [
        ("tiny_bridge_4p", (0, 1, 0, 1)),
        ("matrix_pd", (0, 1)),
        ("hanabi", (0, 0)),
        ("catch", (0,)),
        pytest.param("euchre", (0, 1, 0, 1), marks=SLOW),
        pytest.param("spades", (0, 1, 0, 1), marks=pytest.mark.long),
        pytest.param("hearts", (0, 1, 2, 3), marks=pytest.mark.long),
        pytest.param("dou_dizhu", (0, 1, 2), marks=SLOW),  # whose partners change
    ],
)
def test_sides_of_openspiels_games(game, expected):
    assert sides_of(game).of_seat == expected


@pytest.mark.usefixtures("brief_probes")
def test_listed_sides_count_and_their_mistakes_are_named():
    def listed(sides):
        return sides_of("seated_games:Lottery", sides, names=FOUR, winners=[[0], [1]])

    assert listed([["player_3", 1], [0, "player_2"]]).of_seat == (0, 1, 0, 1)
    for sides, reason in [
        ([[0, 1], [2, "playr_3"]], "no player 'playr_3'. Did you mean player_3"),
        ([[0, 1], [2, 4]], "no player 4.* Its seats, from 0, are player_0,"),
        ([[0, 1], [2, 3, "player_1"]], "lists player_1 twice"),
        ([[0], [2]], "lacks player_1, player_3"),
    ]:
        with pytest.raises(ConfigError, match=f"env.sides: .*{reason}"):
            listed(sides)


@pytest.mark.usefixtures("brief_probes")
@pytest.mark.parametrize(
    ("game", "kwargs", "perfect"),
    [
        ("classic/tictactoe", {}, True),
        ("classic/connect_four", {}, True),
        ("classic/rps", {}, False),
        ("seated_games:Duel", {}, False),
        ("seated_games:Duel", {"shown": True}, True),
        ("seated_games:Duel", {"shown": True, "card": True}, False),
    ],
)
def test_perfect_information_needs_public_moves_and_no_deal(game, kwargs, perfect):
    assert sides_of(game, **kwargs).perfect_information == perfect


def roles_config(game, roles=None, **settings):
    env = {"library": "pettingzoo", "id": game, "kwargs": {"roles": roles} if roles else {}}
    return {"env": env, "algorithm": "mmd", "agent.network.hidden": [32]} | settings


def played_by_hand(policies, episodes):
    """Each role's share of right answers. The game itself checks every action."""
    env, right = games.RolesAtOnce(list(policies)), dict.fromkeys(policies, 0)
    for episode in range(episodes):
        seen, infos = env.reset(episode)
        for seat, policy in enumerate(policies.values()):
            policy.reset(seat, seed=episode)
        while env.agents:
            moves = {}
            for role, policy in policies.items():
                mask = {MASK: infos[role]["legal_actions"]} if infos[role] else {}
                moves[role] = policy.step(seen[role], 0, **mask).action
                right[role] += env.answer(role, moves[role]) == env.cues[role]
            seen, *_, infos = env.step(moves)
    return {role: count / (6 * episodes) for role, count in right.items()}


@pytest.mark.usefixtures("brief_probes")
@pytest.mark.parametrize(
    ("game", "roles", "keyed"),
    [
        ("seated_games:RolesInTurn", ["painter", "reader", "counter"], (True, True)),
        ("seated_games:RolesAtOnce", ["counter", "walker"], (True, False)),
        ("seated_games:RolesAtOnce", ["walker", "runner"], (False, True)),
    ],
)
def test_a_policy_gives_its_network_the_rows_of_training(game, roles, keyed):
    plan = plan_of(load_config(roles_config(game, roles)))
    spec, runner, given = plan.spec, PolicyRunner(plan.agent), []
    assert spec.sides.networks == tuple(range(len(roles)))
    assert (
        tuple(one.path[:1] == ("seat_0",) for one in (spec.leaves[0], spec.action_space.leaves[0]))
        == keyed
    )
    assert TypeAdapter(EnvSpec).validate_python(json.loads(json.dumps(asdict(spec)))) == spec
    policy, inner = Policy(runner), runner.step
    runner.step = lambda inputs: given.append(inputs.rows) or inner(inputs)
    envs, rng = open_envs(plan.config.env, spec, spec.seats), np.random.default_rng(0)
    step, (table,) = envs.reset(0), envs.tables.games("")
    for _ in range(5):
        for row, seat in enumerate(step.envs.tolist()):
            policy.reset(seat)
            mask = {MASK: [0, 1, 2]} if roles[seat] == "counter" else {}
            decision = policy.step(table.env.observe(roles[seat]), **mask)
            table.env.answer(roles[seat], decision.action)
            odds = decision.outputs["probabilities"]
            choices = {"painter": 0, "walker": 3, "runner": 5}.get(roles[seat], 4)
            assert len(odds) == choices and (choices != 4 or odds[3] == 0)
            for name, column in step.observation.items():
                assert np.array_equal(given[-1][name][0], column[row]), name
        masks = step.observation[MASK]
        step = envs.step(step.envs, spec.action_space.random(masks, masks.shape[:2], rng))
    if "counter" in roles:
        policy.reset(roles.index("counter"))
        with pytest.raises(ValueError, match=r"action_mask is missing.*legal_actions"):
            policy.step(3)


@pytest.mark.usefixtures("brief_probes")
def test_a_function_plays_each_role_in_its_own_spaces():
    config = EnvConfig(library="pettingzoo", id="seated_games:RolesInTurn")
    tables = open_envs(config, probe_env(config, 0), 2, scoring=True)
    player = enter("players", "seated_games:knows_its_cue", tables)(np.random.default_rng(0))
    step, actions = tables.reset(0), tables.spec.action_space.random(None, (2, 3), None)
    for t in range(6):
        player.act(step, np.ones((2, 3), bool), actions)
        step = tables.step(step.envs, actions)
        assert (step.reward == 3 * (np.arange(3) == t % 3) - 1).all()


# The defaults of `mmd` would make only a few rounds of so few moves.
SMALL_ROUNDS = {"learner.lr": 0.01, "actors.envs": 33, "learner.batch_size": 256}


@SLOW
@pytest.mark.parametrize(
    ("game", "roles", "settings"),
    [
        ("seated_games:RolesInTurn", ["painter", "reader", "counter"], SMALL_ROUNDS),
        pytest.param(
            "seated_games:RolesAtOnce",
            ["reader", "runner"],
            {"algorithm": "apex"},
            marks=pytest.mark.long,
        ),
    ],
)
def test_unlike_roles_learn(tmp_path, game, roles, settings):
    settings = {"stop.env_steps": 12_000, "evaluation": {"episodes": 12, "every": 10**9}} | settings
    train(roles_config(game, roles) | settings, run_dir=tmp_path, inline=True, quiet=True)
    policies = {role: load_policy(tmp_path / "last.safetensors") for role in roles}
    shares = played_by_hand(policies, 20)
    assert min(shares.values()) > 0.8, shares


@SLOW
def test_an_onnx_graph_ignores_what_belongs_to_other_roles(tmp_path):
    from support.onnx_files import exported

    roles = ["painter", "reader", "counter"]
    plan = plan_of(load_config(roles_config("seated_games:RolesInTurn", algorithm="apex")))
    runner, session = exported(plan, tmp_path / "policy.onnx")
    seats = json.loads(session.get_modelmeta().custom_metadata_map["qtroupe"])["seats"]
    assert seats[1] == {
        "observation": ["observation.seat_1.cue", "observation.seat_1.action_mask"],
        "action": ["action.seat_1"],
        MASK: [0, 1, 2, 3],
    }
    env, policy, rng = games.RolesAtOnce(), Policy(runner), np.random.default_rng(0)
    names = [one.name for one in session.get_outputs()]
    for episode in range(5):
        seen = env.reset(episode)[0]
        for seat, (role, own) in enumerate(zip(roles, seats, strict=True)):
            inputs = {
                ".".join(["observation", *leaf.path]): rng.integers(
                    50, size=(1, *leaf.shape)
                ).astype(leaf.dtype)
                for leaf in plan.spec.leaves
            }
            inputs[".".join(["observation", *SEAT.path])][0] = seat
            inputs[MASK] = rng.random((1, plan.spec.actions)) < 0.5
            inputs[MASK][0, own[MASK]] = env.MASK[: len(own[MASK])]
            for name in own["observation"]:
                inputs[name][0] = seen[role][name.split(".")[2]] if seat == 1 else seen[role]
            outputs = dict(zip(names, session.run(None, inputs), strict=True))
            policy.reset(seat)
            decision = policy.step(seen[role], **({MASK: [0, 1, 2]} if seat == 2 else {}))
            assert outputs[own["action"][0]][0] == pytest.approx(decision.action)
            assert outputs["q_values"][0] == pytest.approx(decision.q_values, abs=1e-4)

"""What is assumed about Hanabi's observation, against OpenSpiel's own account of each game."""

import itertools
import random
import re

import numpy as np
import pyspiel
import pytest
import torch
from support.rig import LISTING, OBSERVATION, Rig, plan_of, weights_of

from qtroupe.agents.actions import greedy as greedy_moves
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.leaves import MASK
from qtroupe.core.teams import GREEDY_MOVE, OWN_CARDS
from qtroupe.envs.opening import open_envs, probe_env
from qtroupe.games import game_rules
from qtroupe.games.hanabi import NEEDED_LATER, NO_CARD, PLAYABLE, USELESS
from qtroupe.games.hanabi_beliefs import CardBeliefs
from qtroupe.learner.trainer import Trainer

SMALL = load_config("hanabi-small").env.kwargs
RULES = [SMALL, {"players": 2}, {"players": 3, "colors": 3, "ranks": 3}, {"players": 5}]
rules = pytest.mark.parametrize("rules", RULES, ids=lambda rules: str(list(rules.values())))


def team_of(rules, **team):
    config = load_config(
        {"env": {"library": "openspiel", "id": "hanabi", "kwargs": rules}, "team": team}
    )
    return config, probe_env(config.env, 0, config.team)


def careful_moves(step, hanabi, rng):
    """Random, but with few plays, so that games last."""
    values = rng.random(step.observation[MASK].shape)
    values[..., hanabi.hand_size : 2 * hanabi.hand_size] *= rng.choice([0.8, 1.2])
    return greedy_moves(values, step.observation[MASK])


def state_of(envs, index):
    return envs._games._envs[index].state


@rules
def test_a_permuted_game_with_permuted_moves_is_the_original(rules):
    hanabi, game = game_rules(team_of(rules)[1]), pyspiel.load_game("hanabi", rules)
    rng, scores, recoloured = random.Random(0), set(), 0
    for _ in range(30):
        order = rng.sample(range(hanabi.colours), hanabi.colours)
        bits, moves = hanabi.recolouring(np.array(order))
        true, seen = game.new_initial_state(), game.new_initial_state()
        while not true.is_terminal():
            if true.is_chance_node():
                card = rng.choice(true.legal_actions())
                true.apply_action(card)
                colour, rank = divmod(card, hanabi.ranks)
                seen.apply_action(order.index(colour) * hanabi.ranks + rank)
                continue
            for player in range(hanabi.players):
                original = np.array(true.observation_tensor(player))
                assert original[bits].tolist() == seen.observation_tensor(player)
                recoloured += (original[bits] != original).any()
            assert sorted(moves[seen.legal_actions()]) == true.legal_actions()
            safe = [
                one
                for one in seen.legal_actions()
                if seen.child(one).returns()[0] > seen.returns()[0]
            ]
            move = rng.choice(safe * 5 + seen.legal_actions())
            seen.apply_action(move)
            true.apply_action(int(moves[move]))
            assert seen.returns() == true.returns()
            scores.add(true.returns()[0])
        assert seen.is_terminal()
    assert len(scores) > 2 and recoloured > 30


@rules
def test_other_play_recolours_for_each_player_and_episode(rules):
    config, spec = team_of(rules, other_play=True, sad=True, auxiliary_weight=1)
    hanabi, rng = game_rules(spec), np.random.default_rng(0)
    mixed, plain = (open_envs(config.env, spec, 3, scoring) for scoring in (False, True))
    orders = list(itertools.permutations(range(hanabi.colours)))
    seen, true, drawn = mixed.reset(5), plain.reset(5), [mixed.symmetry.orders.copy()]
    for _ in range(120):
        now = mixed.symmetry.orders.copy()
        assert (now == drawn[-1])[~seen.first].all()
        drawn.append(now)
        actions, greedy = (careful_moves(seen, hanabi, rng) for _ in "ab")
        real = np.zeros((2, *actions.shape), np.int64)
        for here in np.ndindex(now.shape):
            bits, moves = hanabi.recolouring(np.array(orders[now[here]]))
            moves = np.append(moves, len(moves))
            ours, theirs = ({n: c[here] for n, c in s.observation.items()} for s in (seen, true))
            assert (ours[OBSERVATION] == theirs[OBSERVATION][bits]).all()
            assert (ours[MASK] == theirs[MASK][moves]).all()
            assert moves[ours[GREEDY_MOVE.name]] == theirs[GREEDY_MOVE.name]
            assert (ours[OWN_CARDS] == theirs[OWN_CARDS]).all()
            real[:, *here] = moves[actions[here]], moves[greedy[here]]
        seen, true = mixed.step(seen.envs, actions, greedy), plain.step(true.envs, *real)
        assert (seen.reward == true.reward).all() and (seen.last == true.last).all()
    drawn = np.array(drawn)
    assert (drawn[..., 0] != drawn[..., 1]).any() and (drawn[1:] != drawn[:-1]).any()
    assert plain.symmetry is None


@rules
def test_own_cards_lives_and_the_score_are_the_games(rules):
    config, spec = team_of(rules, auxiliary_weight=1)
    hanabi, rng, envs = game_rules(spec), np.random.default_rng(1), open_envs(config.env, spec, 1)
    step, score, kinds, lost = envs.reset(0), 0, set(), 0
    for _ in range(500):
        state = state_of(envs, 0)
        table, hands = str(state).split("Deck size")[0].split("Hands:")
        heights = {colour: int(rank) for colour, rank in re.findall(r"([RYGWB])(\d)", table)}
        for player, hand in enumerate(hands.split("-----")):
            gaps = [int(r) - heights[c] for c, r in re.findall(r"([RYGWB])(\d) \|\|", hand)]
            wanted = [PLAYABLE if g == 1 else USELESS if g < 1 else NEEDED_LATER for g in gaps]
            wanted += [NO_CARD] * (hanabi.hand_size - len(gaps))
            assert step.observation[OWN_CARDS][0, player].tolist() == wanted
            kinds.update(wanted)
            assert step.observation[OBSERVATION][0, player].tolist() == state.observation_tensor(
                player
            )
        score = 0 if step.first[0] else score + step.score[0]
        assert score == state.returns()[0]
        dead = hanabi.outcomes(step.observation, step.score)["lost"][0]
        assert dead == ("Life tokens: 0" in table)
        lost += dead
        step = envs.step(step.envs, careful_moves(step, hanabi, rng))
    assert kinds >= {PLAYABLE, USELESS, NEEDED_LATER} and lost


@rules
def test_card_beliefs_equal_a_count_of_the_games_own_cards(rules):
    config, spec = team_of(rules)
    hanabi, rng, envs = game_rules(spec), np.random.default_rng(2), open_envs(config.env, spec, 1)
    encoder, step, met = CardBeliefs(hanabi), envs.reset(0), set()
    kinds = [f"{c}{r + 1}" for c in "RYGWB"[: hanabi.colours] for r in range(hanabi.ranks)]
    copies = dict(zip(kinds, hanabi.copies * hanabi.colours, strict=True))

    def chances(weights, traits):
        belief = np.array(weights) / max(1, sum(weights))
        return belief, belief @ traits

    for _ in range(150):
        table, hands, discards = re.split("Hands:|Discards:", str(state_of(envs, 0)))
        heights = {colour: int(rank) for colour, rank in re.findall(r"([RYGWB])(\d)", table)}
        hands = [re.findall(r"(\w\d) \|\| \w\w\|(\D+)(\d+)", one) for one in hands.split("-----")]
        left, traits = [], []
        for kind in kinds:
            colour, rank = kind[0], int(kind[1])
            left.append(copies[kind] - discards.count(kind) - (rank <= heights[colour]))
            lower = [f"{colour}{one}" for one in range(1, rank + 1)]
            needed = rank > heights[colour] and all(discards.count(k) < copies[k] for k in lower)
            traits.append([rank == heights[colour] + 1, not needed, needed and left[-1] == 1])
        met.update(map(tuple, traits))

        # As player 0 sees it, with empty slots for short hands.
        hands = [hand + [("", "", "")] * (hanabi.hand_size - len(hand)) for hand in hands]
        own, others = hands[0], [card for hand in hands[1:] for card in hand]
        unseen = [
            n - [card for card, *_ in others].count(k) for k, n in zip(kinds, left, strict=True)
        ]
        hinted = [
            chances(
                [n * (k[0] in cs and k[1] in rs) for k, n in zip(kinds, counts, strict=True)],
                traits,
            )
            for cards, counts in ((own, unseen), (others, left))
            for _, cs, rs in cards
        ]
        bits = step.observation[OBSERVATION][0, 0]
        known = [[kind == card for kind in kinds] for card, *_ in others]
        known.append(bits[hanabi.parts["moved_card"]].ravel())
        wanted = [bits, *(belief for belief, _ in hinted[: hanabi.hand_size])]
        wanted += [odds for _, odds in hinted + [chances(one, traits) for one in known]]
        features = encoder(torch.from_numpy(bits[None]))[0]
        np.testing.assert_allclose(features, np.concatenate(wanted), rtol=0, atol=1e-6)
        assert len(features) == encoder.features
        step = envs.step(step.envs, careful_moves(step, hanabi, rng))
    assert len(met) >= 4


def test_a_player_sees_nothing_of_its_own_hand():
    config, spec = team_of(SMALL, sad=True, auxiliary_weight=1)
    envs = open_envs(config.env, spec, 200)
    step, views = envs.reset(0), {}
    for index in range(envs.count):
        deal = state_of(envs, index).history()
        inputs = [one[index, 0].tobytes() for n, one in step.observation.items() if n != OWN_CARDS]
        views.setdefault(tuple(deal[2:]), []).append((tuple(deal[:2]), tuple(inputs)))
    assert max(len({own for own, _ in alike}) for alike in views.values()) > 3
    assert all(len({inputs for _, inputs in alike}) == 1 for alike in views.values())


@pytest.mark.parametrize("algorithm", ["apex", "r2d2"])
def test_the_auxiliary_task_is_learned_from_labels_that_no_actor_takes_in(transport, algorithm):
    settings = {key.replace("__", "."): value for key, value in LISTING.items()}
    settings |= {"algorithm": algorithm, "actors.envs": 8, "agent.network.hidden": [32]}
    settings |= {"learner": {"device": "cpu", "lr": 0.01}, "team.auxiliary_weight": 0.5}
    config = load_config("hanabi-small", settings)
    plan = plan_of(config)
    trainer = Trainer(plan.agent)

    class Blind(PolicyRunner):
        def forward(self, rows, state, decides):
            assert OWN_CARDS not in rows
            return super().forward(rows, state, decides)

    rig = Rig(plan, transport, arrays=weights_of(trainer))
    rig.act(rig.actor(Blind), 200)
    batch = rig.everything()

    def guessing():
        view, network = (
            trainer.view(trainer.stage(batch).delivery.tensors),
            trainer.algorithm.network,
        )
        losses = network.guess.loss(view.current(network)["features"], view.rows[OWN_CARDS])
        return view.mean(losses.mean(-1, keepdim=True)).item()

    before = guessing()
    for _ in range(40):
        trainer.update(batch)
    assert before > 0.8 and guessing() < before / 2


def test_the_guessing_loss_is_a_mean_over_the_cards_that_are_held():
    config, spec = team_of(SMALL, auxiliary_weight=1)
    network = PolicyRunner(plan_of(config, spec).agent).network
    with torch.no_grad():
        network.guess.weight.zero_()
        network.guess.bias.copy_(torch.tensor([0.5, 0.25, 0.25, 0.1, 0.1, 0.8]).log())
    labels = torch.tensor([[0, 2], [1, NO_CARD], [NO_CARD, NO_CARD]], dtype=torch.int8)
    losses = network.guess.loss(torch.zeros(3, 128), labels)
    assert losses.tolist() == pytest.approx([-np.log(0.5 * 0.8) / 2, -np.log(0.25), 0])


@pytest.mark.parametrize(
    ("players", "bits", "moves"), [(2, 658, 20), (3, 956, 30), (4, 1041, 38), (5, 1280, 48)]
)
def test_the_published_preset_has_the_published_sizes(players, bits, moves):
    config = load_config("hanabi", {"env.kwargs.players": players})
    plan = plan_of(config)
    assert (plan.spec.leaves[0].shape, plan.spec.actions) == ((bits,), moves + 1)
    assert plan.agent.network.hidden == (512,)
    assert (plan.spec.players, *plan.facts.algorithm.state_shape) == (players, 4, 512)

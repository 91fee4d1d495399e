"""What reaches the learner, item for item, against the slow reference."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import settings as budget
from hypothesis import strategies as st
from support.experience import (
    HALF_DECAYED,
    SHIPPED,
    algorithms,
    anchors_of,
    calibrated_trainer,
    check_sequences,
    check_transitions,
    defaults,
)
from support.reference import shipped_anchors
from support.rig import (
    LISTING,
    OBSERVATION,
    UNUSED_NETWORK,
    Rig,
    plan_for,
    plan_of,
    record_chunks,
    weights_of,
)

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from qtroupe.core.experience import Version, Weights
from qtroupe.protocol.sockets import Transport

FORMS = ["Spell", "SpellNextStep", "SpellSameStep"]
shipped_first = pytest.mark.parametrize(
    "defaults",
    [pytest.param(SHIPPED, id="shipped"), pytest.param({}, id="plain", marks=pytest.mark.slow)],
)

environments = st.fixed_dictionaries(
    {
        "episodes": st.lists(st.tuples(st.integers(1, 25), st.booleans()), min_size=1, max_size=5),
        "masked": st.booleans(),
        "start": st.integers(-2, 2),
    }
)
common = {
    "agent__n_step": st.integers(1, 6),
    "agent__gamma": st.sampled_from([0, 0.5, 0.99, 1]),
    "agent__value_rescaling": st.booleans(),
    "actors__envs": st.integers(1, 3),
    "replay__block_length": st.integers(1, 12),
}


@st.composite
def sequence_settings(draw):
    length = draw(st.integers(1, 10))
    return draw(st.fixed_dictionaries(common)) | {
        "agent__sequence_length": length,
        "agent__stride": draw(st.integers(1, length)),
        "agent__burn_in": draw(st.integers(0, 12)),
        "agent__priority_eta": draw(st.sampled_from([0, 0.9, 1])),
    }


def collect(form, kwargs, steps, address="inproc://rig", **settings):
    plan = plan_for(
        form, kwargs, **LISTING | UNUSED_NETWORK | {"actors__epsilon_spread": 0} | settings
    )
    with Transport() as transport:
        rig = Rig(plan, transport, address)
        rig.weights = Weights(Version("learner", HALF_DECAYED), 0, {})
        chunks = record_chunks(rig)
        rig.act(rig.actor(), steps)
        return plan.config, chunks, rig.everything(), rig


@shipped_first
@budget(max_examples=35)
@given(form=st.sampled_from(FORMS), kwargs=environments, settings=st.fixed_dictionaries(common))
def test_transitions_match_the_reference(defaults, form, kwargs, settings):
    config, chunks, batch, rig = collect(form, kwargs, 150, **settings | defaults)
    assert sorted(anchors_of(batch, 0)) == shipped_anchors(config, chunks, 1, config.agent.n_step)
    assert rig.replay.limiter.collected == len(batch.keys)
    check_transitions(config, batch, rig.first_priorities(chunks, batch))


@shipped_first
@budget(max_examples=35)
@given(form=st.sampled_from(FORMS), kwargs=environments, settings=sequence_settings())
@example(
    form="Spell",
    kwargs={"episodes": [(40, True)]},
    settings={"agent__burn_in": 0, "actors__envs": 1},
)
def test_sequences_match_the_reference(defaults, form, kwargs, settings):
    config, chunks, batch, rig = collect(form, kwargs, 150, algorithm="r2d2", **settings | defaults)
    agent = config.agent
    reach = agent.sequence_length + agent.n_step - 1
    wanted = shipped_anchors(config, chunks, agent.stride, reach)
    assert sorted(anchors_of(batch, agent.burn_in)) == wanted
    check_sequences(config, batch, rig.first_priorities(chunks, batch))


@algorithms
def test_the_shipped_settings_are_those_of_a_bare_config(algorithm):
    ours = plan_for("Spell", algorithm=algorithm, **SHIPPED).config
    bare = load_config({"algorithm": algorithm, "env.id": "known_envs:Spell-v0"})
    assert ours == plan_of(bare).config


@algorithms
@pytest.mark.parametrize("rescaling", [False, True])
def test_the_shipped_network_gives_the_references_first_priorities(transport, algorithm, rescaling):
    kwargs = {"episodes": [(3, True), (31, False), (1, False), (22, True)], "masked": True}
    settings = {"actors__envs": 3, "agent__value_rescaling": rescaling, "learner__device": "cpu"}
    plan = plan_for("Spell", kwargs, algorithm=algorithm, **LISTING | SHIPPED | settings)
    trainer, seen = calibrated_trainer(plan), {}

    class Spy(PolicyRunner):
        def forward(self, rows, state, decides):
            forward = super().forward(rows, state, decides)
            observations = map(tuple, rows[OBSERVATION][:, 0].tolist())
            seen.update(zip(observations, forward.outputs["q"][:, 0], strict=True))
            return forward

    rig = Rig(plan, transport)
    rig.weights = Weights(Version("learner", HALF_DECAYED), 0, weights_of(trainer))
    chunks = record_chunks(rig)
    rig.act(rig.actor(Spy), 250)
    batch = rig.everything()
    priorities = rig.first_priorities(chunks, batch)
    check = check_sequences if algorithm == "r2d2" else check_transitions
    check(plan.config, batch, priorities, lambda observation: seen[tuple(observation)])
    assert priorities.std() > 0.1
    assert trainer.update(batch) == pytest.approx(priorities, abs=1e-4)


@defaults
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("terminates", [False, True])
def test_the_tail_of_an_episode(defaults, form, terminates, address):
    settings = defaults | {"agent__n_step": 5, "agent__gamma": 0.5, "actors__envs": 1}
    _, _, batch, _ = collect(form, {"episodes": [(7, terminates)]}, 40, address, **settings)
    first = np.lexsort(batch.rows[OBSERVATION][0, :, 0, ::-1].T)[:7]
    steps, ends = batch.rows[OBSERVATION][:, first, 0, 2].tolist()
    assert (steps, ends) == ([0, 1, 2, 3, 4, 5, 6], [5, 6, 7, 7, 7, 7, 7])
    tail = [0] * 5 if terminates else [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2]
    assert batch.records["discount"][first, 0].tolist() == [1 / 32, 1 / 32, *tail]


def test_a_time_limit_bootstraps_from_the_final_observation(address):
    settings = {"env__max_episode_steps": 5, "agent__n_step": 1, "actors__envs": 1}
    _, _, batch, _ = collect("Spell", {"episodes": [(99, True)]}, 40, address, **settings)
    assert batch.rows[OBSERVATION][:, 4, 0, 1:].tolist() == [[0, 4], [0, 5]]
    assert batch.records["discount"][4, 0] == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("form", "style"),
    [(form, "copy") for form in (*FORMS[1:], "SpellDisabled", "SpellVectorOnly")]
    + [("Spell", style) for style in ("shared", "strided", "list", "float64", "int16")],
)
def test_every_form_of_an_environment_gives_the_same_transitions(form, style, address):
    def first_episodes(form, style):
        kwargs = {"episodes": [(1, True), (4, False), (9, True)], "style": style, "masked": True}
        _, _, batch, _ = collect(form, kwargs, 300, address, actors__envs=3, actors__epsilon=0)
        assert batch.rows[OBSERVATION].dtype == np.float32
        columns = [*batch.rows[OBSERVATION][:, :, 0], *batch.records.values()]
        return sorted(row for row in np.hstack(columns).tolist() if row[1] < 6)

    plain = first_episodes("Spell", "copy")
    assert len(plain) == 3 * 2 * (1 + 4 + 9)
    assert first_episodes(form, style) == plain


@defaults
def test_short_episodes_in_long_sequences_lose_no_step(defaults, address):
    settings = defaults | {"agent__sequence_length": 80, "agent__burn_in": 40, "actors__envs": 2}
    config, _, batch, rig = collect(
        "Spell", {"episodes": [(3, True)]}, 200, address, algorithm="r2d2", **settings
    )
    check_sequences(config, batch)
    assert (batch.before == 0).all() and (batch.after == 3).all()
    assert not batch.records["state"].any()
    assert rig.replay.limiter.collected == 3 * len(batch.keys) == 192
    # Burn-in and padding are not counted as trained. The sampler has asked for two batches.
    assert rig.replay.limiter.trained in (192, 2 * 192)


@shipped_first
@algorithms
@pytest.mark.parametrize("length", [1, 999])
def test_windows_stay_whole_while_the_table_turns_over(defaults, algorithm, length, address):
    settings = defaults | {"replay__capacity": 1000, "learner__batch_size": 50, "actors__envs": 3}
    config, _, batch, rig = collect(
        "SpellSameStep",
        {"episodes": [(length, False)]},
        7000,
        address,
        algorithm=algorithm,
        **settings,
    )
    (check_sequences if algorithm == "r2d2" else check_transitions)(config, batch)
    assert 1000 - (config.agent.stride or 1) < rig.replay.table.steps <= 1000
    rows = 1000 * (length + 1) / length
    assert len(rig.replay.table.blocks) <= rows / 16 + 3 * (rig.plan.layout.depth + 1)

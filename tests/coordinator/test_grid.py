"""The coordinator's part in the grid, driven by messages alone."""

from support.coordinated import Run, weights

from qtroupe.protocol.weights import GridSender

GRID = {"evaluation__schedule": "grid", "evaluation__every": 100}


def pass_multiple(run, env_steps):
    """Returns whether the actor may go on, once the learner has answered."""
    actor, learner = run.roles["actor"], run.roles["learner"]
    assert actor.claim(env_steps) == env_steps
    learner.beat()
    GridSender(learner).step(lambda: weights(env_steps))
    return actor.claim(env_steps) > env_steps


def test_training_waits_for_a_full_queue_which_outlives_the_coordinator(tmp_path, transport):
    run = Run(tmp_path, transport, **GRID)
    assert pass_multiple(run, 100) and not pass_multiple(run, 200)
    run.restart()
    for member in run.roles.values():
        member.beat()
    assert run.coordinator.held
    first = run.coordinator.assignment().weights
    assert (first.env_steps, first.arrays["w"][0]) == (100, 100)
    run.coordinator.results.grid.drop_first()
    assert run.roles["actor"].claim(200) > 200
    assert run.coordinator.assignment().weights.env_steps == 200


def test_a_run_by_hand_does_not_wait_for_an_evaluator_that_never_came(
    tmp_path, transport, monkeypatch, caplog
):
    monkeypatch.setattr("qtroupe.coordinator.coordinator.STRAGGLER_SECONDS", 0)
    run = Run(tmp_path, transport, roles=("replay", "learner", "actor"), **GRID)
    run.coordinator.step(0)
    assert all(pass_multiple(run, steps) for steps in (100, 200, 300, 400))
    assert len(run.coordinator.results.grid.queue) == 2 and "no evaluator" in caplog.text

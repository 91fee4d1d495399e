"""`eval` meets the opponents that its run has met, and trusts their files no more than the run."""

import numpy as np
import pytest
from support.opponents import SMALL, game_plan, with_logits
from support.policies import save

from qtroupe.agents.policy.file import write_policy
from qtroupe.agents.spec import AgentSpec
from qtroupe.configs.import_paths import ImportPath
from qtroupe.core.experience import Version, Weights
from qtroupe.evaluation.referee import enter_fixed
from qtroupe.launch import ConfigError, train
from qtroupe.tools.evaluation import PlayRequest, evaluate_run

pytestmark = pytest.mark.usefixtures("brief_probes")


def test_eval_plays_the_runs_own_copy_whatever_has_become_of_the_file(tmp_path):
    plan, rival, run = game_plan("Higher"), tmp_path / "rival.safetensors", tmp_path / "run"

    def returns(path=run, **options):
        return {*evaluate_run(PlayRequest(path, 40, **options))["returns"]}

    save(rival, plan, with_logits(plan, [100, 0]))
    settings = SMALL | {"env.id": "secret_games:Higher", "evaluation.opponents": [str(rival)]}
    brief = {"stop.env_steps": 8, "actors.envs": 2, "evaluation.episodes": 2, "learner.lr": 1e-9}
    train(settings, brief, run_dir=run, inline=True, quiet=True)
    save(rival, plan, with_logits(plan, [0, 100]))
    assert returns() == {0, 1}
    assert returns(source=settings) == {-1, 0}  # the user's own config names the file
    rival.unlink()
    assert returns(run / "last.safetensors") == {0, 1}


@pytest.mark.parametrize("key", ["learner.optimizer", "actors.exploration"])
def test_an_opponent_cannot_call_what_the_run_names_only_for_training(tmp_path, key):
    """`eval` does not check those parts, since it never runs them."""
    agent, theirs, path = game_plan("Higher").agent, ImportPath("their_task:make"), tmp_path / "a"
    naming = AgentSpec(agent.config, agent.network.replace(custom_encoder=theirs))
    write_policy(path, naming, Weights(Version("", 0), 0, {}))
    config, files = agent.config.replacing({key: theirs}), {"a": np.fromfile(path, np.uint8)}
    with pytest.raises(ConfigError, match="would run their_task:make"):
        enter_fixed("evaluation.opponents", "a", None, config, files)

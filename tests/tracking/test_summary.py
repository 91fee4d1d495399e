"""A run's scores in words."""

import pytest

from qtroupe.tracking.summary import describe_scores


@pytest.mark.parametrize(
    ("final", "words"), [(35.0, "35 (on other episodes)"), (30.0, "30"), (None, "not scored")]
)
def test_a_final_score_above_the_best_is_said_to_be_of_other_episodes(final, words):
    summary = {"eval_return": 31.0, "final_eval_return": final, "held_out": True}
    assert describe_scores(summary) == f"best policy 31, final policy {words}"

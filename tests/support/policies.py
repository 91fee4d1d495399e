"""Policy files with fresh weights."""

from qtroupe.agents.policy import file as policy_file
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.experience import Version, Weights


def save(path, plan, arrays=None):
    arrays = arrays or PolicyRunner(plan.agent).export()
    policy_file.write_policy(path, plan.agent, Weights(Version("a", 0), 0, arrays))
    return arrays

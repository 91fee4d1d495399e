"""Time to a score, alone and beside the peers. Scores are from unseen episodes."""

import argparse
import json

import beside_sb3
from commands import machine
from timed_training import Task, describe, measure_seeds


def minatar(game: str, mark: float) -> Task:
    """To what its paper's DQN has after 5M frames. The goal is higher, as scores are noisy."""
    settings = (f"env.id=MinAtar/{game}-v0", f"stop={{env_steps: null, eval_return: {mark * 1.1}}}")
    return Task("minatar", mark, 600, 1, settings, episodes=300, epsilon=0.1)


TASKS = {
    "position-only-cartpole": Task("position-only-cartpole", 0.95, 60, 3),
    "cartpole-pool": Task("cartpole", 475, 90, 1, ("actors.workers=2",)),
    "cartpole-remote": Task("cartpole", 475, 90, 1, ("actors.inference=remote",)),
    "repeat-previous-pool": Task("repeat-previous", 0.95, 90, 1, ("actors.workers=2",)),
    "repeat-previous-remote": Task("repeat-previous", 0.95, 90, 1, ("actors.inference=remote",)),
    "repeat-previous-apex": Task("repeat-previous", 0.95, 60, 1, ("algorithm=apex",), False),
    "breakout": minatar("Breakout", 10),
    "asterix": minatar("Asterix", 17),
    "freeway": minatar("Freeway", 50),
    "seaquest": minatar("Seaquest", 20),
    "space-invaders": minatar("SpaceInvaders", 44),
    "breakout-greedy": Task("minatar", 20, 300, 1, ("stop.env_steps=null",)),
    "pong": Task("pong", 18, 900, 1, episodes=30),
}
NAMES = [*beside_sb3.RACES, "defaults", *TASKS]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench learning", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--task", action="append", choices=NAMES, help="default: all, in 2 hours")
    parser.add_argument("--seeds", type=int, help="default: each task's own number")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--peer-seconds", type=float, default=300, help="its limit in a race")
    options = parser.parse_args()

    def seeds(usual: int) -> range:
        return range(options.first_seed, options.first_seed + (options.seeds or usual))

    results, ratios, lines = {}, {}, []
    for name in options.task or NAMES:
        if race := beside_sb3.RACES.get(name):
            results[name] = beside_sb3.race(race, seeds(race.seeds), options.peer_seconds)
            ratios[name] = results[name]["ratio"]
            lines.append(beside_sb3.describe_race(name, results[name]))
        elif name == "defaults":
            results[name] = beside_sb3.defaults(beside_sb3.CHORES, seeds(3))
            lines += [beside_sb3.describe_chore(*one) for one in results[name].items()]
        else:
            results[name] = measure_seeds(name, TASKS[name], seeds(TASKS[name].seeds))
            lines.append(describe(name, results[name]))
    report = {"machine": machine(), "tasks": results, "ratios": ratios}
    print(json.dumps(report, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()

# Ape-X on Pong from 84×84 pixels, with the defaults. The best return is 21.
env: {id: ALE/Pong-v5, sticky_actions: false}
# A game has 2,000 steps or more, and evaluation takes its CPU time from training. Two
# players can also keep a rally going for ever.
evaluation: {episodes: 2, confirmation_episodes: 10, envs: 10, time_limit: 3500, cpu_share: 0.1}
stop: {eval_return: 18.7, seconds: 800}

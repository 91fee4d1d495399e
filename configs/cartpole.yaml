# Ape-X on CartPole, which counts as solved at 475.
env: {id: CartPole-v1}
agent: {n_step: 8, action_gap: 0.5, loss: squared, network: {hidden: [64, 64], scale_factor: 1}}
# Much exploration, or the agent sees too little of the track to learn to steer back.
actors: {envs: 64, epsilon: 0.6, epsilon_spread: 1, hold: 1, epsilon_decay_updates: 0}
replay: {ratio: 4}
learner: {lr: 2e-3, target_every: 8}
evaluation: {episodes: 50, envs: 100}
stop: {eval_return: 497, seconds: 300}

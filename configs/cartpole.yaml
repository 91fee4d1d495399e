# Ape-X on CartPole. The task counts as solved at 475.
env: {id: CartPole-v1}
agent: {n_step: 5}
learner: {lr: 1e-3, target_every: 50}
stop: {eval_return: 497, seconds: 300}

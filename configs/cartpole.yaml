# Ape-X on CartPole, which counts as solved at 475.
env: {id: CartPole-v1}
agent: {n_step: 16, network: {hidden: [64, 64]}}
actors: {hold: 1}  # a random push that is held only drops the pole
replay: {ratio: 4}
learner: {target_every: 8}
stop: {eval_return: 497, seconds: 300}

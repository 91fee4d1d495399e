# R2D2 with a bonus for novelty, for rewards that random play does not find. Set `env.id`.
algorithm: novelty
env: {id: MiniGrid-KeyCorridorS3R2-v0}
agent:
  gamma: 0.96  # a wasted step must cost more than the network's errors
  sequence_length: 16
  stride: 16
  burn_in: 0
  network: {hidden: [], core: linear}  # memory gets the greedy policy out of loops
actors: {epsilon: 0.25, epsilon_spread: 2, hold: 1, epsilon_decay_updates: 100}
evaluation: {episodes: 32, every: 25_000}
stop: {seconds: 300}

# R2D2 with a bonus for novelty, for rewards that random play does not find. Set `env.id`.
algorithm: novelty
env: {id: MiniGrid-KeyCorridorS3R2-v0}
agent: {gamma: 0.96}  # a wasted step must cost more than the network's errors
evaluation: {every: 25_000}
stop: {seconds: 300}

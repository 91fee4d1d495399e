# VDN on PettingZoo's simple spread: three players move at once, to cover three landmarks.
env: {library: pettingzoo, id: mpe/simple_spread-v4}
# Each player is also charged for its own collisions.
team: {method: vdn, average_rewards: true, show_seat: false}
agent: {gamma: 0.9, n_step: 2, network: {normalize_inputs: false, output_scale: 1}}
actors: {envs: 32, epsilon: 0.5, epsilon_spread: 3, hold: 1, epsilon_decay_updates: 0}
replay: {ratio: 16}
learner: {lr: 1e-3, target_every: 50, soft_target: false}
evaluation: {episodes: 100, envs: 100, every: 25_000}
stop: {seconds: 280}

# R2D2 on POPGym's RepeatPreviousEasy: name the suit of an earlier card. The best return is 1.
algorithm: r2d2
env: {id: popgym-RepeatPreviousEasy-v0}
# Actions do not change what comes next, so a long horizon would only add noise.
agent: {gamma: 0.2, n_step: 1, sequence_length: 8, stride: 8, network: {hidden: []}}
actors: {hold: 1, epsilon_decay_updates: 0}
replay: {warmup: 500, ratio: 16}
learner: {batch_size: 96, lr: 1e-2}
evaluation: {episodes: 25, every: 1000}
stop: {eval_return: 0.99, seconds: 300}

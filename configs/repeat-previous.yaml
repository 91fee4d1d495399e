# R2D2 on POPGym's RepeatPreviousEasy: name the suit of an earlier card. The best return is 1.
algorithm: r2d2
env: {id: popgym-RepeatPreviousEasy-v0}
# Actions do not change what comes next, so a long horizon would only add noise.
agent: {gamma: 0.5, n_step: 1, sequence_length: 12, stride: 12, network: {hidden: [64]}}
actors: {envs: 64, hold: 1, epsilon_decay_updates: 0}
learner: {lr: 3e-3}
stop: {eval_return: 0.99, seconds: 300}

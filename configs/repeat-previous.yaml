# R2D2 on POPGym's RepeatPreviousEasy: name the suit of the card from three steps ago. The best is 1.
algorithm: r2d2
env: {id: popgym-RepeatPreviousEasy-v0}
agent: {gamma: 0.9, n_step: 1, network: {hidden: [64]}}
learner: {lr: 3e-3}
stop: {eval_return: 0.99, seconds: 300}

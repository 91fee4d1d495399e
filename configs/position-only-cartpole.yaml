# R2D2 on POPGym's PositionOnlyCartPoleEasy, which hides the velocities. The best is 1.
algorithm: r2d2
env: {id: popgym-PositionOnlyCartPoleEasy-v0}
agent: {n_step: 5, network: {hidden: [64]}}
learner: {lr: 2e-3}
stop: {eval_return: 0.99, seconds: 300}

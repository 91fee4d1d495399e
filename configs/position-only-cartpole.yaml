# R2D2 on POPGym's PositionOnlyCartPoleEasy, which hides the velocities. The best return is 1.
algorithm: r2d2
env: {id: popgym-PositionOnlyCartPoleEasy-v0}
agent: {n_step: 8, network: {core: lstm}}
actors: {hold: 1}  # a random push that is held only drops the pole
learner: {lr: 4e-3}
stop: {eval_return: 0.985, seconds: 300}

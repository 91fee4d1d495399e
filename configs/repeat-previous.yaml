# R2D2 on POPGym's RepeatPreviousEasy: name the suit of an earlier card. The best return is 1.
algorithm: r2d2
env: {id: popgym-RepeatPreviousEasy-v0}
agent:
  gamma: 0.1  # actions do not change what comes next, so a long horizon would only add noise
  network: {hidden: [], core: lstm}
learner: {lr: 2e-2}
stop: {eval_return: 0.99, seconds: 300}

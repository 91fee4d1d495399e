# R2D2 with attention and a linear recurrence, for a cue far from its use. Set `env.id`.
algorithm: r2d2
env: {id: popgym-RepeatPreviousHard-v0}
agent:
  gamma: 0.94  # memory reaches back without it, and a long horizon only adds noise
  sequence_length: 256
  network:
    core: {id: hybrid, kwargs: {window: 128, changes: true}}  # the burn-in follows the window
learner: {batch_size: 8}
stop: {seconds: 120}

# The best recipe found for twenty minutes on two cores. docs/study.md has what it gains.
data:
  size: 112
  draws: 4
  augment: {zoom: 0.1, rotate: 10, shift: 0.05, gain: 0.2, gamma: 0.2}
method:
  name: edmae
  growth: 16
  blocks: [4, 6, 8]
  patch: 16
  masking: block
  standardise: frame
  alignment: 0
  head_width: 96
optim:
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.3
  warmup: 200
  schedule: cosine
train:
  steps: 6400
  preferred_global_batch: 64
  preferred_micro_batch: 32
  log_every: 50
zero:
  stage: 0  # so small a network has nothing worth partitioning

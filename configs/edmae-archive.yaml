# The paper's network for an archive of cines: a budget in steps, warm-up and cosine decay.
# The masking and the standardising are what helped `edmae-small` most.
data:
  size: 224
  draws: 8
  augment: {zoom: 0.1, rotate: 10, shift: 0.05, gain: 0.2, gamma: 0.2}
method:
  name: edmae
  masking: block
  standardise: frame
optim:
  lr: 1.0e-3
  betas: [0.9, 0.95]
  warmup: 2000
  schedule: cosine
train:
  steps: 100000
  preferred_global_batch: 1024
  preferred_micro_batch: 128
  log_every: 50

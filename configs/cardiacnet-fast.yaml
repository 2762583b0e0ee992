# CardiacNet's losses on networks designed for speed, with a budget in steps for an archive.
# Name the class column with data.domain.
data:
  size: 112
  resize: 144
  frames: 16
  seconds: 1.0
  augment: {zoom: 0.1, rotate: 10, gain: 0.2}
method:
  name: cardiacnet
  design: fast
  widths: [96, 192, 256]
  discriminator_widths: [64, 128, 256]
  codes: 2048
  bank: 1024
  redrawn_pairs: 2  # of 8: the transport loss needs many clips, and costs little for each
  weights: {cycle: 5, identity: 10}
optim:
  lr: 5.0e-4
  betas: [0.9, 0.99]
  weight_decay: 0.01
  warmup: 500
  schedule: cosine
train:
  steps: 20000
  preferred_global_batch: 128
  preferred_micro_batch: 16
  log_every: 50

# The paper's settings. docs/edmae.md gives the reason for each one that the paper leaves open.
data:
  size: 224
  augment: {zoom: 0.1, rotate: 10, shift: 0.05, gain: 0.2, gamma: 0.2}
method:
  name: edmae
  encoder: densenet
  growth: 32
  blocks: [6, 12, 24, 16]
  patch: 32
  mask_ratio: 0.75
optim:
  name: adamw
  lr: 1.0e-3
  schedule: plateau
train:
  epochs: 100
  preferred_global_batch: 64
  preferred_micro_batch: 16

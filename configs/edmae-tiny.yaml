# A small DenseNet at half the size, for trying things on a CPU.
data:
  size: 112
  draws: 4
  augment: {zoom: 0.1, rotate: 10, shift: 0.05, gain: 0.2, gamma: 0.2}
method:
  name: edmae
  growth: 16
  blocks: [4, 6, 8]
  patch: 16
  head_width: 96
optim:
  lr: 2.0e-3
  warmup: 10
  schedule: cosine
train:
  steps: 300
  preferred_global_batch: 32
  preferred_micro_batch: 16

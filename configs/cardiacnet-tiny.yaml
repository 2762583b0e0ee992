# A narrow fast network on four small frames, for trying things on a CPU.
# Name the class column with data.domain.
data:
  size: 80
  resize: 96
  frames: 4
  seconds: 0.8
  window: 32
  augment: {zoom: 0.1, rotate: 10, gain: 0.2}
method:
  name: cardiacnet
  design: fast
  widths: [16, 32]
  discriminator_widths: [16, 16, 32]
  codes: 256
  redrawn_pairs: 3  # of 12: the transport loss needs many clips, and costs little for each
  weights: {cycle: 5, identity: 10}
optim:
  lr: 2.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.01
  warmup: 30
  schedule: cosine
train:
  steps: 1000
  preferred_global_batch: 24
  preferred_micro_batch: 24
  checkpoint_every: 125

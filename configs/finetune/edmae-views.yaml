# EDMAE's view classifier: a linear head and cross-entropy, on single frames.
data:
  frames: 1
  augment: {zoom: 0.1, rotate: 10, shift: 0.05, gain: 0.2, gamma: 0.2}
method:
  encoder_lr: 1
optim:
  lr: 1.0e-3
  schedule: plateau
train:
  epochs: 100
  preferred_global_batch: 32
  preferred_micro_batch: 16
  checkpoint_every: 100

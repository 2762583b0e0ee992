# The paper's sizes, augmentation, optimiser and schedule. docs/cardiacnet.md gives each choice and its reason.
# Name the class column with data.domain.
data:
  size: 112
  resize: 144
  frames: 16
  window: 48
  eval_window: 64
  augment: {flip_x: true, flip_y: true}
method:
  name: cardiacnet
  design: paper
  widths: [64, 128, 128, 256, 256]
  discriminator_widths: [64, 128, 256, 512]
  codes: 2048
  redrawn_pairs: 1  # of 2, to fit 12 GB
optim:
  name: adam
  lr: 2.25e-4
  betas: [0.9, 0.99]
  weight_decay: 1.0e-3
  schedule: step
  step_epochs: 400
  factor: 0.1
train:
  epochs: 1000
  preferred_global_batch: 8  # redraws two pairs a step
  preferred_micro_batch: 4

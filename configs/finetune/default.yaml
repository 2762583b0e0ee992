# What `finetune` starts from. The input size and channels are the encoder's own.
data:
  augment: {zoom: 0.15, rotate: 15, shift: 0.08, gain: 0.3, gamma: 0.3}
optim:
  lr: 3.0e-3
  warmup: 50
  schedule: cosine
train:
  steps: 2000
  preferred_global_batch: 16
  preferred_micro_batch: 8
  checkpoint_every: 200
  patience: 5

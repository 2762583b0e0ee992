# EDMAE at a tenth of an archive run's length. Give data.path, run.dir and sweep.target.
base: edmae-archive
optim:
  warmup: 500
train:
  steps: 10000
space:
  optim.lr: {min: 2.0e-4, max: 4.0e-3, log: true}
  method.mask_ratio: [0.5, 0.6, 0.75, 0.85]
  method.alignment: {min: 0.25, max: 4, log: true}
  method.momentum: [0, 0.99, 0.999]
sweep:
  search: optuna
  trials: 24

# Six short trials for a CPU. Give data.path, run.dir and sweep.target.
base: edmae-tiny
train:
  steps: 120
space:
  optim.lr: [2.0e-3, 5.0e-4]
  method.mask_ratio: [0.75, 0.5, 0.9]
sweep:
  search: grid
  probes: 4
  reduction: 2
  clips: 300

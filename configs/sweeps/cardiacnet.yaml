# The balance of CardiacNet's losses. Give data.path, data.domain, run.dir and sweep.target.
base: cardiacnet-fast
optim:
  warmup: 200
train:
  steps: 4500
space:
  optim.lr: {min: 1.0e-4, max: 2.0e-3, log: true}
  method.weights.adversarial: {min: 0.005, max: 0.2, log: true}
  method.weights.transport: {min: 1, max: 20, log: true}
  method.weights.centroid: {min: 1, max: 20, log: true}
  method.weights.identity: [0, 5, 10]
sweep:
  search: optuna
  trials: 16
  clips: 1000

# What `echo-pretrain demo` trains: edmae-small, cut to a minute or so on a CPU.
extends: edmae-small
optim:
  warmup: 20
train:
  steps: 400
  preferred_global_batch: 32
  preferred_micro_batch: 16
  log_every: 10

# For `edmae-small`: about five minutes on two cores.
extends: finetune/default
method:
  decoder_width: 64
optim:
  lr: 5.0e-3
train:
  steps: 1600
zero:
  stage: 0

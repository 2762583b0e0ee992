# EDMAE's CAMUS segmentation: DenseUNet and the focal loss, trained like its view classifier.
extends: finetune/edmae-views
method:
  loss: focal
  gamma: 2
  alpha: 0.25
  dice: 0
  decoder_width: 512

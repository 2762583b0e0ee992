# CardiacNet's experiment on its own PAH data set.
extends: cardiacnet
data:
  domain: pah

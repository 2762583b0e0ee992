# CardiacNet's experiment on its own ASD data set.
extends: cardiacnet
data:
  domain: asd

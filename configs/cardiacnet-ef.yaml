# CardiacNet's experiments on ejection fraction, for CAMUS and EchoNet-Dynamic.
extends: cardiacnet
data:
  domain: ef
  normal: ">=55"
  abnormal: "<=50"

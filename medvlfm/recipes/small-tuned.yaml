# Self-critical tuning of a trained `small`, which --init names.
extends: small
reward:
  metrics: [rouge1, 0.5*cider]
train:
  epochs: 1
  lr: 0.0003
  warmup_steps: 10
  final_lr_scale: 0.1
decode:
  agreement: [rouge1, cider]

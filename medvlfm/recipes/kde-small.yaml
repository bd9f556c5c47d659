# KDE with its smallest network, sized for two CPU cores and a few thousand images.
extends: kde
data:
  crop_aspect: null
model:
  towers:
    - {library: timm, name: efficientnet_b0.ra_in1k, size: 128, lr_scale: 0.1}
train:
  epochs: 3
  batch_size: 32
  warmup_steps: 20

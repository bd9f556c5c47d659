# KDE's best run: classify an image into ten groups, then take its nearest training image's caption.
# The paper gives no training settings, so those are ours.
model:
  towers:
    - {library: timm, name: vit_base_patch32_224.augreg_in21k_ft_in1k, size: 224, lr_scale: 0.03}
  groups: 10
train:
  epochs: 5
  batch_size: 64
  lr: 0.001
  warmup_steps: 200

seed: 42
data:
  train_splits:
  - train
  valid_split: valid
  crop_area:
  - 0.9
  - 1.0
  crop_aspect:
  - 0.75
  - 1.3333333333333333
  shuffle_shards: 16
  cache_features: false
model:
  towers:
  - name: ./tower
    weights: pretrained
    options: {}
    fp8: false
    library: transformers
    size: 16
    layer: -2
    class_token: false
    lr_scale: 0.0
    mean:
    - 0.5
    - 0.5
    - 0.5
    std:
    - 0.5
    - 0.5
    - 0.5
  groups:
    anywhere:
    - C1
    first:
    - C0
train:
  epochs: 3
  max_steps: null
  batch_size: 64
  lr: 0.001
  warmup_steps: 1
  warmup_start_scale: 0.01
  final_lr_scale: 0.1
  weight_decay: 0.05
  clip_norm: 1.0
  save_every: 500
  validate_every: null
  metrics:
  - rouge1
  - bleu1
  - bleu4
  - cider
  select_by: rouge1
decode:
  neighbours: 2
  agreement:
  - rouge1
  - 0.3*cider
  strategy: nearest
  filters:
  - credits
  - annotations
  - length
  - figure
  - label
  most_words: 60
runtime:
  precision: fp32
  placement: auto
  checkpointing: null
  micro_batch: 32
  caption_batch: 64
  workers: null
  compile: null
  attention: auto
  deepspeed: zero3
  keep_checkpoints: 2
  save_interval: 1800.0
  time_limit: null
  timeout: 1800.0
  max_bad_samples: null

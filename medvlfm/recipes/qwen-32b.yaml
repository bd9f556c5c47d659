# PCLmed with Qwen2.5 32B and its own vocabulary.
extends: pclmed
model:
  llm: {name: Qwen/Qwen2.5-32B}
train:
  clip_norm: 1.0

# PCLmed with Llama 3.1 8B and its own vocabulary.
extends: pclmed
model:
  llm: {name: meta-llama/Llama-3.1-8B}
train:
  clip_norm: 1.0

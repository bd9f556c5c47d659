# PCLmed with Llama 3.1 70B and its own vocabulary.
extends: pclmed
model:
  llm: {name: meta-llama/Llama-3.1-70B}
train:
  clip_norm: 1.0

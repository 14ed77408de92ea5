# Gemma 3 27B on thirty-two H100s. The model is gated: accept its licence on the Hub first.
extends: paper
model:
  path: google/gemma-3-27b-it
parallel: {tp: 8, pp: 1, dp: 4}
rollout: {tp: 8, replicas: 4}
train: {micro_batch_tokens: 4096}

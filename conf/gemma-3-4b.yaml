# Gemma 3 4B on four H100s. The model is gated: accept its licence on the Hub first.
extends: paper
model:
  path: google/gemma-3-4b-it
parallel: {tp: 2, pp: 1, dp: 2}
rollout: {tp: 2, replicas: 2}
train: {micro_batch_tokens: 4096}

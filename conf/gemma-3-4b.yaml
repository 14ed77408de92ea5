# Four H100s. The model is gated: accept its licence on the Hub first.
extends: paper
model:
  path: google/gemma-3-4b-it
parallel: {tp: 1, pp: 1, dp: 4}
rollout: {tp: 1, replicas: 4}
train: {micro_batch_tokens: 4096}

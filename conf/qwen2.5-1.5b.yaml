# Qwen2.5-1.5B on one H100.
extends: paper
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
parallel: {tp: 1, pp: 1, dp: 1}
rollout: {tp: 1, replicas: 1}
train: {micro_batch_tokens: 8192}

# Qwen2.5-3B on four H100s.
extends: paper
model:
  path: Qwen/Qwen2.5-3B-Instruct
parallel: {tp: 1, pp: 1, dp: 4}
rollout: {tp: 1, replicas: 4}
train: {micro_batch_tokens: 4096}

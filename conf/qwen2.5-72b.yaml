# Qwen2.5-72B on sixty-four H100s.
extends: paper
model:
  path: Qwen/Qwen2.5-72B-Instruct
parallel: {tp: 8, pp: 4, dp: 2}
rollout: {tp: 8, replicas: 8}
train: {micro_batch_tokens: 2048}

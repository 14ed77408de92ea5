# Qwen2.5-32B on thirty-two H100s.
extends: paper
model:
  path: Qwen/Qwen2.5-32B-Instruct
parallel: {tp: 8, pp: 1, dp: 4}
rollout: {tp: 8, replicas: 4}
train: {micro_batch_tokens: 4096}

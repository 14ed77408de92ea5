# Qwen2.5-14B on sixteen H100s.
extends: paper
model:
  path: Qwen/Qwen2.5-14B-Instruct
parallel: {tp: 4, pp: 1, dp: 4}
rollout: {tp: 4, replicas: 4}
train: {micro_batch_tokens: 4096}

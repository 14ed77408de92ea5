# FP8, and a step does not wait for its slowest groups.
train:
  precision: fp8
rollout:
  carry_over: 0.05

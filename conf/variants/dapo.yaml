# DAPO: a higher upper clip, a mean over tokens, refills and a length penalty.
# It is by Yu et al. 2025 (arXiv 2503.14476). docs/method.md says where it departs from the paper.
method:
  beta: 0
  clip: 0.2
  clip_high: 0.28
  aggregation: token
  max_refills: 9
reward:
  overlong: 0.5  # the paper's 1 is half the gap between its rewards of -1 and 1
train:
  updates_per_step: 4

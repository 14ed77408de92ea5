# The answer on which a group's languages agree stands in for the gold (arXiv 2606.01464). The format reward stays.
data:
  unlabelled: true
reward:
  accuracy: 0
  group: [megatron_polygrpo.rivals:self_consistency]

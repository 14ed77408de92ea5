# CISPO: the ratio is clipped as a weight, so every token keeps its gradient.
# It is by MiniMax 2025 (arXiv 2506.13585). Like the paper, it keeps the rest of DAPO.
extends: variants/dapo
method:
  objective: cispo
  clip: 1  # no lower bound
  clip_high: 4

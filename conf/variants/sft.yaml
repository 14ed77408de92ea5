# Supervised training on the data's worked responses, under the prompt of a free response.
data:
  unlabelled: true
method:
  objective: sft
  free: 1
  constrained: 0
  adaptive: false
  aggregation: token
  beta: 0

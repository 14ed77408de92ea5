# A response that is told a language can use only that language's script (arXiv 2505.14815).
method:
  script_constrained: true

"""The sizes that bound the learner's working memory. The plan reads them too, so this file imports nothing."""

# Attention sees each sequence whole, prefix and all. Its rows may come to this many times a micro-batch's budget.
MAX_REPEATS = 2
HEAD_CHUNK_TOKENS = {"cuda": 1024, "cpu": 256}

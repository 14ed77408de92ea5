"""What tests/forked.py has imported before it forks."""

import importlib
import os

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
runtime = importlib.import_module("megatron_polygrpo.learner.runtime")
runtime.prepare("cpu", None)
for module in ("training.loop", "launch.train", "evaluation.standalone", "evaluation.benchmark_tables"):
    importlib.import_module(f"megatron_polygrpo.{module}")
importlib.import_module("transformers.models.qwen2.modeling_qwen2")
importlib.import_module("tests.bf16_products").install()

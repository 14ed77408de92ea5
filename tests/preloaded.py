"""What tests/forked.py has imported before it forks."""

import gc
import importlib
import os

gc.set_threshold(50_000)  # as the command does
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
runtime = importlib.import_module("megatron_polygrpo.learner.runtime")
runtime.prepare("cpu", None)
for module in ("training.loop", "launch.train", "evaluation.standalone", "evaluation.benchmark_tables"):
    importlib.import_module(f"megatron_polygrpo.{module}")
importlib.import_module("transformers.models.qwen2.modeling_qwen2")
importlib.import_module("tests.bf16_products").install()
gc.freeze()  # a collection in a fork would copy every page

"""The seconds that `polygrpo train` takes to publish Qwen2.5-0.5B's shape to a real CPU server at TP 2.

`--against FOLDER` times another checkout of the project too, with the same server.
"""

import shutil
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import scripted, work
from benchmarks.sizes import TINY
from megatron_polygrpo.models.random_model import write_random_model

SETTINGS = [
    *("run.device=cpu", "train.precision=bf16", "method.beta=0", "method.constrained=1"),
    *("parallel.tp=2", "rollout.tp=2", "rollout.placement=shared", "rollout.max_new_tokens=8"),
    "reward.custom=megatron_polygrpo.launch.toy_task:even_tokens",
]


def run(args: Namespace, scratch: Path) -> dict[str, Any]:
    shape = work.SMALL | {"num_key_value_heads": 2} if TINY else work.find_shape("0.5B")
    model = write_random_model(scratch / "model", shape, torch.bfloat16)
    figures: dict[str, Any] = {}
    for name, checkout in {"ours": None, **({"theirs": args.against} if args.against else {})}.items():
        task = scripted.write_task(scratch / name, model.folder, questions=2, steps=args.repeats)
        steps = work.train(["defaults", *task, *SETTINGS, *args.settings], scratch / name / "run", checkout=checkout)
        figures[name] = {"seconds": median(step["seconds/publish"] for step in steps)}
        if not checkout:
            figures[name]["bytes_between_ranks"] = steps[0]["publish/bytes"]
        shutil.rmtree(scratch / name)
    if args.against:
        figures["speedup"] = figures["theirs"]["seconds"] / figures["ours"]["seconds"]
    return figures

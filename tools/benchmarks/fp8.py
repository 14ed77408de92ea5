"""FP8's log-prob error against BF16, and a learning curve in each. With no GPU it compares BF16 with fp32."""

import subprocess
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks import work
from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.distributed.processes import POLYGRPO
from megatron_polygrpo.launch.toy_task import toy_settings, toy_shape

FP8 = {recipe: ["train.precision=fp8", f"train.fp8_recipe={recipe}"] for recipe in ("tensorwise", "blockwise")}
BF16 = {"bf16": ["train.precision=bf16"]}
PRECISIONS = BF16 | FP8 if work.ON_GPU else {"fp32": ["train.precision=fp32"]} | BF16


def run(args: Namespace, scratch: Path) -> dict:
    work.start_learner_process()

    model = next(iter(work.make_models(scratch).values()))
    samples, logprobs = work.make_samples(4, model.arch.vocab, tied=False), []
    toy = [
        *toy_settings(scratch / "toy", toy_shape(model.arch, 1, 1), "even_tokens"),
        "rollout.backend=embedded",
        "train.steps=20",
    ]
    figures: dict = {"hardware": work.HARDWARE}
    for name, settings in PRECISIONS.items():
        config = work.make_config("method.beta=0", *settings)
        logprobs.append(np.concatenate(work.make_learner(config, model).logprobs(samples, 1.0)))
        work.free_memory()
        folder = scratch / name
        subprocess.run([*POLYGRPO, "train", "defaults", *toy, f"run.dir={folder}", *settings], check=True)
        figures[name] = {
            "mean_logprob_error": float(np.abs(logprobs[-1] - logprobs[0]).mean()),
            "reward_by_step": [round(step["reward"], 2) for step in read_json_lines(RunFolder(folder).metrics)],
        }
    return figures

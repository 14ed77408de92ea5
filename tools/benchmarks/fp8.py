"""The sampler gap and a toy task's learning curve in BF16 and each FP8 recipe. With no GPU, in fp32 and BF16."""

from argparse import Namespace
from pathlib import Path
from statistics import fmean

from benchmarks import work
from benchmarks.sizes import TINY
from megatron_polygrpo.launch.toy_task import toy_settings, toy_shape
from megatron_polygrpo.models.architecture import read_architecture

FP8 = {recipe: ["train.precision=fp8", f"train.fp8_recipe={recipe}"] for recipe in ("tensorwise", "blockwise")}
BF16 = {"bf16": ["train.precision=bf16"]}
PRECISIONS = BF16 | FP8 if work.ON_GPU else {"fp32": ["train.precision=fp32"]} | BF16


def run(args: Namespace, scratch: Path) -> dict:
    like = read_architecture(work.shape_folder("1.5B"))
    toy = toy_settings(scratch / "toy", toy_shape(like, tp=1, pp=1), "even_tokens")
    toy += [
        "rollout.backend=embedded",
        *(["train.steps=1", "train.questions_per_step=1"] if TINY else ["train.steps=20"]),
    ]
    figures: dict = {"hardware": work.HARDWARE}
    for name, settings in PRECISIONS.items():
        folder = scratch / name
        steps = work.train(["defaults", *toy, f"run.dir={folder}", *settings], folder)
        figures[name] = {
            "sampler_gap": fmean(step["sampler_gap"] for step in steps),
            "reward_by_step": [round(step["reward"], 2) for step in steps],
        }
    return figures

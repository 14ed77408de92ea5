"""Decoding rounds and stale tokens with and without `rollout.carry_over`, through the generator and a real server.

Both are counts, so the model is small and nothing is learned. Every run waits for all in its first and last steps.
"""

from argparse import Namespace
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks import scripted, work
from benchmarks.sizes import TINY
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.models.locate import Model
from megatron_polygrpo.models.random_model import write_random_model
from megatron_polygrpo.rollout.generator import RolloutGenerator
from megatron_polygrpo.rollout.sampler import Sampler
from megatron_polygrpo.training.metrics import rollout_metrics

QUESTIONS, STEPS = (8, 3) if TINY else (256, 14) if work.ON_GPU else (32, 8)
SHARE = 0.25 if TINY else 0.05


def sample(config: Config, model: Model, sampler: Sampler) -> dict[str, Any]:
    source = work.prompt_source(config, model.folder)
    rounds, groups = [], []
    with closing(RolloutGenerator(config, source, RewardFunction(config.reward), sampler, {"batches": 0})) as generator:
        for step in range(1, STEPS + 1):
            while not generator.next_chunk(step).last:
                pass
            learned, metrics = generator.take_groups()
            rounds.append(metrics["rounds"])
            groups.append(learned)
    questions = [group.problem.question for step in groups for group in step]
    between = rollout_metrics([group for step in groups[1:-1] for group in step])
    return {
        "each_question_once": len(questions) == len(set(questions)) == QUESTIONS * STEPS,
        "tokens": sum(len(each.completion.tokens) for step in groups for group in step for each in group.responses),
        "rounds_by_step": rounds,
        "rounds": fmean(rounds[1:-1]),
    } | {name: value for name, value in between.items() if name.startswith("stale_tokens")}


def run(args: Namespace, scratch: Path) -> dict[str, Any]:
    model = write_random_model(scratch / "model", work.SMALL | {"num_hidden_layers": 1}, torch.float32)
    config = work.make_config(*scripted.write_task(scratch / "task", model.folder, QUESTIONS, STEPS), *args.settings)
    scripted.force_lengths(scripted.Lengths(args.lengths))
    with work.serving(config, model) as pool:
        waiting = sample(config, model, pool)
        config.rollout.carry_over = SHARE
        carrying = sample(config, model, pool)
    return {"times_fewer_rounds": waiting["rounds"] / carrying["rounds"], "waiting": waiting, "carrying": carrying}

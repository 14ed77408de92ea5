"""Decoding rounds and stale tokens with `rollout.carry_over`, through the generator and a real server.

Both are counts, so the model is small and nothing is learned. Waiting for all would take as many rounds as the longest
response to a step's questions had tokens. The first and last steps do wait for all, and are left out of ours.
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

QUESTIONS, STEPS = (8, 3) if TINY else (256, 20) if work.ON_GPU else (256, 6)
SMALLEST = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "num_attention_heads": 1,
    "intermediate_size": 64,
    "vocab_size": 320,
}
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
    whole = [group for step in groups for group in step]
    longest = {group.problem.question: max(len(each.completion.tokens) for each in group.responses) for group in whole}
    batches = (source.questions(step) for step in range(1, STEPS + 1))
    waiting = [max(longest[question.problem.question] for question in batch) for batch in batches]
    between = rollout_metrics([group for step in groups[1:-1] for group in step])
    return {
        "times_fewer_rounds": fmean(waiting) / fmean(rounds[1:-1]),
        "each_question_once": len(whole) == len(longest) == QUESTIONS * STEPS,
        "rounds_by_step": rounds,
        "rounds_if_waiting": waiting,
    } | {name: value for name, value in between.items() if name.startswith("stale_tokens")}


def run(args: Namespace, scratch: Path) -> dict[str, Any]:
    model = write_random_model(scratch / "model", work.SMALL | SMALLEST, torch.float32)
    config = work.make_config(*scripted.write_task(scratch / "task", model.folder, QUESTIONS, STEPS), *args.settings)
    scripted.force_lengths(scripted.Lengths(args.lengths))
    config.rollout.carry_over = SHARE
    with work.serving(config, model) as pool:
        return sample(config, model, pool)

"""Decoding, grading, packing and logging for 1,280 responses, as if they all arrived at the same moment.

In a run, groups are graded while others are sampled, so only the last one's grading is on the critical path.
"""

import json
import time
from argparse import Namespace
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from benchmarks import work
from benchmarks.sizes import TINY
from megatron_polygrpo.base.records import Completion
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.models.random_model import write_random_model
from megatron_polygrpo.rollout.generator import RolloutGenerator
from megatron_polygrpo.training.inputs import prepare_inputs
from megatron_polygrpo.training.metrics_logger import MetricsLogger
from megatron_polygrpo.training.resuming import roll_back

GROUPS = 4 if TINY else 256
SENTENCE = "She has 3 * 4 = 12 pens and gives 5 away, so 12 - 5 = 7 are left. "


def run(args: Namespace, scratch: Path) -> dict:
    work.start_learner_process()
    from megatron.core import parallel_state

    from megatron_polygrpo.learner.passes import micro_batches

    parallel_state.initialize_model_parallel()
    rng, data = np.random.default_rng(0), scratch / "problems.jsonl"
    data.write_text("".join(json.dumps({"question": f"{n}: how many?", "answer": "7"}) + "\n" for n in range(GROUPS)))
    model = write_random_model(scratch / "model", work.SMALL, torch.float32).folder
    config = work.make_config(
        f"model.path={model}",
        f"data.train={data}",
        f"run.dir={scratch / 'run'}",
        "train.steps=9",
        f"train.questions_per_step={GROUPS}",
    )
    Path(config.run.dir).mkdir()
    inputs = prepare_inputs(config)
    roll_back(RunFolder(config.run.dir), 0)

    def completion(length: int) -> Completion:
        text = f"[Thinking]\n{(SENTENCE * 20)[:length]}\n#### {rng.integers(7, 9)}"
        tokens = np.array(inputs.prompter.tokenizer.encode(text), np.int32)
        return Completion(tokens, np.zeros(len(tokens), np.float32), False)

    replies: list[Future] = [Future() for _ in range(GROUPS)]
    for reply in replies:
        reply.set_result([completion(length) for length in work.response_lengths(rng, 5)])
    sampler: Any = SimpleNamespace(submit=lambda *_: replies)
    logger = MetricsLogger(config, 0, 9)
    generator = RolloutGenerator(config, inputs.prompt_source, inputs.reward_function, sampler, {"batches": 0})
    learned, steps = {"seconds/step": 1.0, "skipped_updates": 0, "entropy": 0.0}, []
    for step in range(1, 3 + args.repeats):
        marks = [time.perf_counter()]
        chunk = generator.next_chunk(step)
        marks.append(time.perf_counter())
        micro_batches(chunk.samples, config, torch.device(work.DEVICE))
        marks.append(time.perf_counter())
        logger.log(step, generator.take_groups()[0], learned)
        marks.append(time.perf_counter())
        generator.upcoming.result()  # in a run, the next prompts are ready long before the step ends
        steps.append(np.diff(marks))
    grading, packing, logging = np.min(steps, axis=0).tolist()
    parts = {"grading_all_groups": grading, "packing": packing, "logging": logging}
    return {"hardware": work.HARDWARE, "critical_path_seconds": grading / GROUPS + packing + logging, "seconds": parts}

"""A supervised step, in tokens a second, beside TRL's SFTTrainer on the same token ids. Install the `bench` extra."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from benchmarks import work
from benchmarks.learner import MICRO_BATCH_TOKENS
from benchmarks.peer import Clock
from benchmarks.sizes import TINY
from benchmarks.work import ON_GPU
from megatron_polygrpo.base.records import Chunk, Sample
from megatron_polygrpo.models.locate import Model

ROWS = 4 if TINY else 256 if ON_GPU else 16
# TRL is timed in each of these ways, and its best counts.
BATCHES = (2,) if TINY else (16, 32, 64) if ON_GPU else (1, 2, 4)
# Without FlashAttention, packed rows would attend to each other. Sorting by length saves most of the padding.
WAYS: dict[str, dict[str, Any]] = {"sorted by length": {"train_sampling_strategy": "group_by_length"}}
if ON_GPU:
    WAYS["padding-free"] = {"padding_free": True, "attention": "flash_attention_2"}


def our_seconds(args: Namespace, model: Model, samples: list[Sample]) -> float:
    config = work.make_config("variants/sft", f"train.questions_per_step={ROWS}", *args.settings)
    learner = work.make_learner(config, model)

    def step() -> None:
        learner.accumulate(Chunk(samples, last=True, on_policy=False))
        learner.update(1)

    times = []
    for config.train.micro_batch_tokens in MICRO_BATCH_TOKENS:
        with suppress(torch.OutOfMemoryError):
            times += [work.seconds_of(step) for _ in range(args.repeats + ON_GPU)]
    return min(times)


def trl_seconds(
    model: Model, samples: list[Sample], repeats: int, batch: int, attention: str = "sdpa", **way: Any
) -> float:
    rows = {
        "input_ids": [[*sample.prompt.tolist(), *sample.response.tolist()] for sample in samples],
        "completion_mask": [[0] * len(sample.prompt) + [1] * len(sample.response) for sample in samples],
    }
    settings = SFTConfig(
        output_dir=str(model.folder.parent / "trl"),
        # On a GPU it so keeps no fp32 masters.
        model_init_kwargs={"dtype": "bfloat16" if ON_GPU else "float32", "attn_implementation": attention},
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        use_liger_kernel=ON_GPU,
        gradient_checkpointing=False,
        completion_only_loss=True,
        max_length=None,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=len(samples) // batch,
        max_steps=repeats + ON_GPU,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **way,
    )
    clock = Clock()
    SFTTrainer(
        str(model.folder),
        args=settings,
        train_dataset=Dataset.from_dict(rows),
        processing_class=AutoTokenizer.from_pretrained(model.folder),
        callbacks=[clock],
    ).train()
    return min(clock.seconds)


def compare(args: Namespace, model: Model) -> dict:
    vocab = model.arch.vocab
    prompts = [free % vocab for free, *_ in work.group_prompts(ROWS, args.prompts)]
    lengths = work.response_lengths(np.random.default_rng(0), ROWS)
    samples = work.samples_of(list(zip(prompts, lengths.tolist(), strict=True)), vocab)
    samples = [Sample(each.prompt, each.response, each.logprobs, 1.0, group=n) for n, each in enumerate(samples)]
    ours = our_seconds(args, model, samples)
    theirs = {}
    for name, way in WAYS.items():
        for batch in BATCHES:
            work.free_memory()
            with suppress(torch.OutOfMemoryError, ImportError):  # FlashAttention may not be installed
                theirs[f"TRL, {name}, {batch} a batch"] = trl_seconds(model, samples, args.repeats, batch, **way)
    tokens = sum(len(sample) + 1 for sample in samples)
    speeds = {name: round(tokens / spent) for name, spent in ({"ours": ours} | theirs).items()}
    return {"speedup_over_trl": min(theirs.values()) / ours, "tokens_per_second": speeds}


def run(args: Namespace, scratch: Path) -> dict:
    work.start_learner_process()
    models = work.make_models(scratch, args.model)
    return {"hardware": work.HARDWARE} | {name: compare(args, model) for name, model in models.items()}

"""The learner's matrix arithmetic at Qwen2.5-7B's shape, counted over the micro-batches of a step of 256 groups."""

from argparse import Namespace
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import work
from benchmarks.sizes import TINY
from megatron_polygrpo.base.records import Sample
from megatron_polygrpo.config.settings import Config, MethodConfig, ModelConfig
from megatron_polygrpo.learner.packing import pack, plan_micro_batches
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.locate import find_architecture
from megatron_polygrpo.planning.memory import parameters

# As in the recipe.
GROUPS = 16 if TINY else 256
BUDGET = 4096
RANKS = 4


def forward(arch: Architecture, samples: list[Sample], whole_head: bool = False) -> float:
    """Padding and attention's repeated rows count. With `whole_head`, prompt tokens get logits too."""
    head, total = arch.vocab * arch.hidden, 0
    for members in plan_micro_batches(samples, BUDGET, RANKS, 32) if samples else ():
        batch = pack(samples, members, 32, MethodConfig(), torch.device("cpu"))
        total += len(batch.tokens) * (parameters(arch) - 2 * head)
        total += len(batch.tokens if whole_head else batch.targets) * head
        total += arch.layers * arch.query_width * int(batch.boundaries.diff().long().square().sum())
    return 2.0 * total


def run(args: Namespace, scratch: Path) -> dict:
    work.start_learner_process()
    from megatron_polygrpo.learner.learner import split_by_work

    arch, figures = find_architecture(ModelConfig("Qwen/Qwen2.5-7B-Instruct")), {}
    for name, tied in (("no ties", False), ("half tied", True)):
        samples = work.make_samples(GROUPS, arch.vocab, tied, Config().kl_share, source=args.prompts)
        with_kl, without_kl, _ = split_by_work(MethodConfig(), samples)
        # A backward pass is two forward ones, and the reference one more.
        ours = 4 * forward(arch, with_kl) + 3 * forward(arch, without_kl)
        stock = 4 * forward(arch, work.unshared(samples), whole_head=True)
        figures[name] = {"stock_over_ours": stock / ours, "petaflops": ours / 1e15}
    return figures | {"mean_prompt_tokens": fmean(len(sample.prompt) for sample in samples)}

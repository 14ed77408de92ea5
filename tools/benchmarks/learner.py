"""The learner's whole step, in rollout tokens a second, beside the stock recipe's and TRL's."""

from argparse import Namespace
from collections import defaultdict
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch

from benchmarks import work
from benchmarks.sizes import TINY
from benchmarks.work import ON_GPU, make_samples, unshared
from megatron_polygrpo.base.records import Chunk, Sample
from megatron_polygrpo.config.cards import HOPPER
from megatron_polygrpo.config.settings import Config, MethodConfig
from megatron_polygrpo.models.locate import Model

GROUPS = 4 if TINY else 64 if ON_GPU else 16
# Every contestant is timed at each of its sizes, and its best counts.
MICRO_BATCH_TOKENS = (8192, 16384) if ON_GPU else (1024, 2048)
TRL_BATCHES = (8, 16) if ON_GPU else (1, 2)
LONG = 32 if TINY else 4096 if ON_GPU else 1024
KEEP = Config().kl_share


def seconds(
    args: Namespace, model: Model, loads: dict[str, list[Sample]], *settings: str, repeats: int = 0
) -> dict[str, float]:
    """Loads named stock get the stock recipe. They take turns, so that a drift in the machine's speed hits all."""
    from benchmarks.stock import stock_step

    groups = len(next(iter(loads.values()))) // 5
    config = work.make_config(f"train.questions_per_step={groups}", *args.settings, *settings)
    learner, times = work.make_learner(config, model), defaultdict(list)

    def step(name: str) -> object:
        if name.startswith("stock"):
            return stock_step(learner, unshared(loads[name]))
        learner.accumulate(Chunk(loads[name], last=True))
        return learner.update(1)

    rounds = (repeats or args.repeats) + ON_GPU  # on a GPU the first compiles the kernels
    for _, config.train.micro_batch_tokens, name in product(range(rounds), MICRO_BATCH_TOKENS, loads):
        with suppress(torch.OutOfMemoryError):
            times[name].append(work.seconds_of(step, name))
    learner = None
    work.free_memory()
    return {name: min(times[name]) for name in loads}


def compare(args: Namespace, model: Model) -> dict:
    """Stock does the same work whether or not groups are tied, so one timing of it serves both."""
    samples = partial(make_samples, GROUPS, model.arch.vocab, source=args.prompts)
    every, half_tied = samples(tied=True), samples(tied=True, keep=KEEP)
    loads = {"stock": every, "stock, dropping tied groups": [sample for sample in every if sample.advantage]}
    loads |= {"ours, no ties": samples(tied=False, keep=KEEP), "ours, half tied": half_tied}
    if args.full:
        loads |= {"ours, exact": every, "ours, exact, nothing shared": unshared(every)}
    times = seconds(args, model, loads)
    ours = times["ours, half tied"]
    figures: dict = {
        "speedup_over_stock": times["stock"] / ours,
        "speedup_with_no_ties": times["stock"] / times["ours, no ties"],
    }
    figures["speedup_over_stock_dropping_ties"] = times["stock, dropping tied groups"] / ours
    if ON_GPU and torch.cuda.get_device_capability() >= HOPPER:
        for recipe in ("tensorwise", "blockwise"):
            times |= seconds(
                args, model, {f"ours, FP8 {recipe}": half_tied}, "train.precision=fp8", f"train.fp8_recipe={recipe}"
            )
        figures["fp8_speedup_over_stock"] = times["stock"] / times["ours, FP8 tensorwise"]
    if args.full:
        long = make_samples(GROUPS // 4, model.arch.vocab, False, length=LONG, source=args.prompts)
        stock, exact = seconds(args, model, {"stock": long, "ours": long}).values()
        figures["exact_speedup_on_long_responses"] = stock / exact
    if args.full and find_spec("trl"):
        from benchmarks.peer import trl_seconds

        times["TRL"] = min(
            trl_seconds(model.folder, every, MethodConfig().beta, batch, args.repeats) for batch in TRL_BATCHES
        )
        figures["speedup_over_trl"] = times["TRL"] / ours
    tokens = sum(len(sample) + 1 for sample in every)
    return figures | {"tokens_per_second": {name: round(tokens / spent) for name, spent in times.items()}}


def run(args: Namespace, scratch: Path) -> dict:
    work.start_learner_process()
    results = {name: compare(args, model) for name, model in work.make_models(scratch, args.model).items()}
    *others, largest = results
    return {"hardware": work.HARDWARE, "model": largest} | results[largest] | {name: results[name] for name in others}

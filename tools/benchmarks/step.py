"""Whole steps of `polygrpo train` with SGLang, on responses of given lengths.

On a CPU: streaming against the same phases in sequence, with sampler and learner on a core each.
On a GPU that both share: the default and `variants/fast` against stock. Stock's step is a bare client of the same
server, then the stock learner, and is given our own publishing.
"""

import asyncio
import shutil
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import learner, sampling, scripted, work
from benchmarks.sizes import TINY
from megatron_polygrpo.models.locate import Model

FORCE_LENGTHS = "from benchmarks import scripted; scripted.force_lengths(scripted.Lengths({path!r}))"
IN_SEQUENCE = "from megatron_polygrpo.rollout import generator; generator.chunk_tokens = lambda config: float('inf')"
QUESTIONS = 2 if TINY else 256 if work.ON_GPU else 16
MEASURES = ("seconds/step", "seconds/sample", "seconds/learn", "seconds/publish", "rounds", "tokens/sampled")
FIRST_TIMED = 1 if TINY else 2  # earlier steps compile kernels, and have no lengths to go by


def phases(args: Namespace, model: Model, folder: Path, *settings: str, prelude: str = "") -> dict[str, float]:
    """The mean of the steps before the last, which waits for all."""
    task = scripted.write_task(folder, model.folder, QUESTIONS, steps=FIRST_TIMED + args.repeats + 1)
    prelude = f"{FORCE_LENGTHS.format(path=args.lengths)}\n{prelude}"
    steps = work.train(["defaults", *task, *settings, *args.settings], folder / "run", prelude)[FIRST_TIMED:-1]
    shutil.rmtree(folder)
    return {name: fmean(step[name] for step in steps) for name in MEASURES}


def stock_phases(args: Namespace, model: Model, folder: Path) -> dict[str, float]:
    """On the questions of our timed steps."""
    task = scripted.write_task(folder, model.folder, QUESTIONS, steps=FIRST_TIMED + args.repeats + 1)
    config, lengths = work.make_config(*task, *args.settings), scripted.Lengths(args.lengths)
    source = work.prompt_source(config, model.folder)
    batches = [source.questions(FIRST_TIMED + 1 + number) for number in range(args.repeats)]
    steps = [[(p.tokens, lengths.of(p)) for question in batch for p in question.prompts] for batch in batches]
    with work.serving(config, model) as pool:
        asyncio.run(sampling.bare_client(pool, [(prompt[::-1], 8) for prompt, _ in steps[0]]))  # warms it up
        sample = fmean(work.seconds_of(asyncio.run, sampling.bare_client(pool, requests)) for requests in steps)
    samples = work.samples_of(steps[0], model.arch.vocab)
    return {
        "seconds/sample": sample,
        "seconds/learn": learner.seconds(args, model, {"stock": samples}, repeats=1)["stock"],
    }


def on_shared_gpu(args: Namespace, model: Model, folder: Path) -> dict[str, Any]:
    ours = phases(args, model, folder / "ours")
    fast = phases(args, model, folder / "fast", "variants/fast")
    stock = stock_phases(args, model, folder / "stock") | {"seconds/publish": ours["seconds/publish"]}
    stock["seconds/step"] = sum(stock.values())
    weights = sum(path.stat().st_size for path in model.folder.glob("*.safetensors"))
    return {
        "speedup_over_stock": stock["seconds/step"] / ours["seconds/step"],
        "fast_speedup_over_stock": stock["seconds/step"] / fast["seconds/step"],
        "publish_gb_per_second": weights / 1e9 / ours["seconds/publish"],
        "ours": ours,
        "variants/fast": fast,
        "stock": stock,
    }


def on_two_cores(args: Namespace, model: Model, folder: Path) -> dict[str, Any]:
    settings = ["rollout.concurrency=15", "train.micro_batch_tokens=1024"]
    streamed = phases(args, model, folder / "streamed", *settings)
    in_sequence = phases(args, model, folder / "in-sequence", *settings, prelude=IN_SEQUENCE)
    speedup = in_sequence["seconds/step"] / streamed["seconds/step"]
    return {"speedup": speedup, "streamed": streamed, "in sequence": in_sequence}


def run(args: Namespace, scratch: Path) -> dict[str, Any]:
    if work.ON_GPU:
        work.start_learner_process()
    compare = on_shared_gpu if work.ON_GPU else on_two_cores
    models = work.make_models(scratch, args.model)
    return {"hardware": work.HARDWARE} | {name: compare(args, model, scratch / name) for name, model in models.items()}

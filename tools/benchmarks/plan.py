"""Prints the plan's step times beside published and measured ones."""

import dataclasses

from megatron_polygrpo.config.cards import CARDS
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.recipes import RECIPES
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.planning.memory import sampler_memory
from megatron_polygrpo.planning.plan import for_cluster
from megatron_polygrpo.planning.timing import Work, step_seconds

# NeMo RL 0.5's performance summary: 2,048 responses, four updates, nothing skipped. Its totals imply the prompts.
NEMO = "train.questions_per_step=512 method.constrained=3 train.updates_per_step=4 rollout.max_new_tokens=4096"
NEMO += " train.tied_keep=1"
APART = "rollout.placement=separate rollout.max_staleness=1"
EIGHT_B, HALVES = "Meta-Llama-3-8B-Instruct", f"{NEMO} {APART} parallel.dp=8 rollout.replicas=8"
QWEN3_32B = {"heads": 64, "ffn": 25600}
CASES: list[tuple] = [
    (
        "NeMo RL, 8B, on-policy",
        EIGHT_B,
        {},
        f"{NEMO} parallel.pp=2 parallel.dp=8 rollout.replicas=16",
        (127, 1019),
        "step",
        92.8,
    ),
    ("NeMo RL, 8B, one step off", EIGHT_B, {}, HALVES, (131, 1123), "step", 64.8),
    ("NeMo RL, 8B, one step off, FP8", EIGHT_B, {}, f"{HALVES} train.precision=fp8", (136, 1128), "step", 53.0),
    (
        "NeMo RL, Qwen3-32B",
        "Qwen2.5-32B-Instruct",
        QWEN3_32B,
        f"{NEMO} parallel.tp=4 parallel.pp=4 parallel.dp=2 rollout.tp=4 rollout.replicas=8",
        (104, 3251),
        "step",
        376,
    ),
    (
        "SGLang on an H200, 1.5B (fitted)",
        "Qwen2.5-1.5B-Instruct",
        {},
        "cluster.gpu=h200 rollout.max_new_tokens=1024",
        (160, 315),
        "sample",
        17,
    ),
    (
        "SGLang on an H200, 7B (fitted)",
        "Qwen2.5-7B-Instruct",
        {},
        "cluster.gpu=h200 rollout.max_new_tokens=1024",
        (160, 315),
        "sample",
        31,
    ),
]

shapes = RECIPES / "shapes"
for name, model, changes, settings, lengths, phase, published in CASES:
    config = for_cluster(apply_overrides(Config(), settings.split()))
    arch, card = dataclasses.replace(read_architecture(next(shapes.rglob(model))), **changes), CARDS[config.cluster.gpu]
    cache = sampler_memory(config, arch, card.memory).kv_cache
    planned = getattr(step_seconds(config, arch, card, Work(*lengths)._replace(tied=0, shared=0), cache), phase)
    print(f"| {name} | {published:g} s | {planned:.0f} s | {planned / published - 1:+.0%} |")

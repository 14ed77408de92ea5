"""An estimate of a step's time, from arithmetic, memory traffic and a few constants. docs/slurm.md gives its error."""

import math
from dataclasses import replace
from statistics import NormalDist, fmean
from typing import NamedTuple

from megatron_polygrpo.config.cards import Card
from megatron_polygrpo.config.resolve import colocated, concurrency, replicas
from megatron_polygrpo.config.settings import Config, PromptConfig, RolloutConfig
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.planning.memory import (
    itemsize,
    kv_bytes_per_token,
    offloaded,
    parameters,
    sampler_weights,
    unsplit_bytes,
    worst_stage,
)

FLOPS_SHARE, FLOPS_SHARE_WITH_TP = 0.47, 0.42  # of the peak, as Megatron-LM reports for 7B and 70B
FP8_SPEEDUP = 1.5
# Estimates. Each micro-batch reads the weights and adds to the gradient. Quantising them for FP8 costs more.
MICRO_BATCH_COST_TOKENS = 256
QUANTISING_COST_TOKENS = 400
LAUNCH_SECONDS = 0.4e-3  # the host's time to launch one pass of one layer in BF16; FP8 has twice the kernels
BANDWIDTH_SHARE = 0.7
SERVER_SECONDS_PER_TOKEN = 20e-6  # SGLang's own work on the host
LAYER_SECONDS = 40e-6  # launching one layer's kernels and all-reduces, for each decoded position
# A line through verl's figures for 7B, 32B and 72B. The rate is of the bytes that reach a rank from others.
PUBLISH_SECONDS = 2.5
PUBLISH_BYTES_PER_SECOND = 5.5e9
PASSES_OVER_A_SHARD = 10  # on its own GPU: two copies and two checksums
# From a 7B model's responses to MGSM in ten languages, in multiples of their mean length: the longest of a step's, and
# the length within which all but a share s of the groups are whole, which is 1.2 / s ** 0.3.
LONGEST = 7.3
BUDGET_SCALE = 1.2
BUDGET_POWER = 0.3


class Work(NamedTuple):
    """What the responses are like. The defaults are typical of a 7B model on grade-school maths."""

    prompt_tokens: int = 160
    response_tokens: int = 330
    tied: float = 0.5
    shared: float = 0.8  # of the prompt tokens, those that another response's prompt begins with too
    batches: float | None = None  # of questions sampled for a step, where a run has shown it
    whole_head: bool = False  # prompt tokens get logits too, as they do in stock


def assumed_work(prompt: PromptConfig, max_new_tokens: int) -> Work:
    """Where nothing was measured. A model that thinks is given a limit to suit it, and fills a good part of that."""
    thinks = prompt.thinking or (prompt.thinking is None and prompt.style == "r1")
    usual = Work().response_tokens
    return Work(response_tokens=min(max(usual, max_new_tokens // 4) if thinks else usual, max_new_tokens))


def expected_batches(questions: int, max_refills: int, work: Work) -> float:
    """A step draws another batch while fewer than `questions` of its groups are mixed."""
    if work.batches:
        return min(work.batches, 1 + max_refills)
    if work.tied in (0, 1):
        return 1 + max_refills * work.tied
    batches = 1.0
    for drawn in range(1, max_refills + 1):
        mean = drawn * questions * (1 - work.tied)
        is_short = NormalDist(mean, math.sqrt(mean * work.tied)).cdf(questions - 0.5)
        batches += is_short
        if is_short < 1e-6:
            break
    return batches


class Seconds(NamedTuple):
    """A step's phases, and the whole, which is less than their sum where they overlap."""

    sample: float
    learn: float
    publish: float
    offload: float
    step: float


def step_seconds(config: Config, arch: Architecture, card: Card, work: Work, kv_cache: int) -> Seconds:
    work = work._replace(response_tokens=min(work.response_tokens, config.rollout.max_new_tokens))
    if config.method.is_supervised:  # every row is learned, none shares a question, and nothing is sampled
        learn = learn_seconds(config, arch, card, work._replace(tied=0.0, shared=0.0))
        return Seconds(0.0, learn, 0.0, 0.0, learn)
    batches = expected_batches(config.train.questions_per_step, config.method.max_refills, work)
    sample = batches * sample_seconds(config, arch, card, work, kv_cache)
    learn = learn_seconds(config, arch, card, work._replace(tied=max(0.0, 1 - batches * (1 - work.tied))))
    copying = PASSES_OVER_A_SHARD * sampler_weights(config, arch) / (card.bandwidth * BANDWIDTH_SHARE)
    publish = PUBLISH_SECONDS + publish_bytes(config, arch) / PUBLISH_BYTES_PER_SECOND + copying
    apart = config.rollout.backend == "sglang" and not colocated(config)
    if apart and config.rollout.max_staleness:  # only a step's first batch is sampled ahead
        both = max(sample / batches, learn) + sample - sample / batches
    elif apart and config.train.updates_per_step == 1 and not (config.method.max_refills or config.method.advantages):
        # The learner starts when the first groups are in.
        both = max(sample, learn) + min(sample, learn) / 2
    else:
        both = sample + learn
    parts = offloaded(config, arch, card.memory)
    learner = worst_stage(config, arch)
    moved = learner.reference * ("reference" in parts) + 2 * learner.optimizer * ("optimizer" in parts)
    offload = moved / card.host_bandwidth
    return Seconds(sample, learn, publish, offload, both + publish + offload)


def stock_seconds(config: Config, arch: Architecture, card: Card, work: Work, kv_cache: int) -> Seconds:
    """A step of slime's recipe in the same layout and by the same constants.

    It waits for every response, learns from all of them whole and in BF16, and gathers whole tensors to publish.
    """
    rollout = replace(config.rollout, carry_over=0.0, transport="group")
    train = replace(config.train, tied_keep=1.0, precision=config.train.precision.replace("fp8", "bf16"))
    stock = replace(config, rollout=rollout, train=train)
    seconds = step_seconds(stock, arch, card, work, kv_cache)
    learn = learn_seconds(stock, arch, card, work._replace(shared=0, whole_head=True))
    both = max(seconds.sample, learn) if rollout.max_staleness else seconds.sample + learn
    # How weights travel does not decide what must leave the GPU.
    offload = step_seconds(config, arch, card, work, kv_cache).offload
    return Seconds(seconds.sample, learn, seconds.publish, offload, both + seconds.publish + offload)


def publish_bytes(config: Config, arch: Architecture) -> int:
    """The most that a rank receives from others, or that rank 0 sends to servers, but for the vocabulary's padding."""
    tp, pp, server_tp = config.parallel.tp, config.parallel.pp, config.rollout.tp
    whole = itemsize(config.train) * parameters(arch)
    if config.rollout.backend != "sglang":
        return round(whole * (1 - 1 / (tp * pp)))
    if config.rollout.transport != "ipc":
        return whole
    # In its own stage's layers, a rank already holds where its slice of each tensor overlaps its server's.
    ranks = range(min(math.lcm(tp, server_tp), replicas(config) * server_tp))
    slices = [(rank % tp / tp, rank % server_tp / server_tp) for rank in ranks]
    overlap = min(max(0, min(mine + 1 / tp, its + 1 / server_tp) - max(mine, its)) for mine, its in slices)
    unsplit = unsplit_bytes(config, arch)
    return round((whole - unsplit) * (1 / server_tp - overlap / pp) + unsplit * (1 - (pp == 1) / tp))


def decoding_rounds(rollout: RolloutConfig, work: Work) -> int:
    """The most tokens that a response gains in a step."""
    budget = BUDGET_SCALE / rollout.carry_over**BUDGET_POWER if rollout.carry_over else math.inf
    return round(min(rollout.max_new_tokens, min(LONGEST, budget) * work.response_tokens))


def forward_flops(arch: Architecture, work: Work) -> float:
    """For one sequence. Only attention sees a shared prefix again, and the head sees response tokens only."""
    length = work.prompt_tokens + work.response_tokens
    head = arch.vocab * arch.hidden
    body = parameters(arch) - head * (1 if arch.tied else 2)
    windows = [min(length, each.window or length) for each in arch.attention]
    attention = arch.layers * arch.query_width * fmean(window * (2 - window / length) for window in windows)
    scored = length if work.whole_head else work.response_tokens
    return 2 * ((length - work.shared * work.prompt_tokens) * body + length * attention + scored * head)


def learn_seconds(config: Config, arch: Architecture, card: Card, work: Work) -> float:
    train = config.train
    parallel = config.parallel
    kept = 1 - work.tied * (1 - config.kl_share)
    sequences = config.responses_per_step * kept
    reference = config.kl_share / kept
    passes = (2 if train.lora_rank else 3) + bool(config.method.beta) * reference
    passes += train.recompute + (1 - 1 / train.updates_per_step)
    rate = card.flops * (FLOPS_SHARE if parallel.tp == 1 else FLOPS_SHARE_WITH_TP)
    rate *= FP8_SPEEDUP if train.precision == "fp8" else 1
    tokens = sequences * ((1 - work.shared) * work.prompt_tokens + work.response_tokens) / train.updates_per_step
    micro_batches = max(1, math.ceil(tokens / parallel.dp / train.micro_batch_tokens))
    idle = (micro_batches + parallel.pp - 1) / micro_batches
    fp8 = train.precision == "fp8"
    quantising = fp8 * QUANTISING_COST_TOKENS / (1 if train.recompute else micro_batches)  # else once an update
    small = 1 + (MICRO_BATCH_COST_TOKENS + quantising) / train.micro_batch_tokens
    arithmetic = sequences * forward_flops(arch, work) * passes * small / (rate * parallel.ranks)
    layer_passes = micro_batches * train.updates_per_step * passes * arch.layers / parallel.pp
    return idle * max(arithmetic, layer_passes * LAUNCH_SECONDS * (2 if fp8 else 1))


def sample_seconds(config: Config, arch: Architecture, card: Card, work: Work, kv_cache: int) -> float:
    rollout = config.rollout
    sequences = config.responses_per_step / replicas(config)
    per_token = kv_bytes_per_token(config, arch)
    tokens = sequences * work.response_tokens
    mean_context = work.prompt_tokens + work.response_tokens / 2
    room = kv_cache / per_token / mean_context if kv_cache > 0 else math.inf
    at_once = max(1.0, min(sequences, concurrency(config), room))
    # Full batches while requests queue, and then the longest response alone.
    positions = (sequences / at_once - 1) * work.response_tokens + decoding_rounds(rollout, work)
    bandwidth = card.bandwidth * BANDWIDTH_SHARE
    position = sampler_weights(config, arch) / bandwidth + arch.layers * LAYER_SECONDS
    arithmetic = sequences * forward_flops(arch, work) / (card.flops * FLOPS_SHARE * rollout.tp)
    return (
        positions * position + arithmetic + tokens * (mean_context * per_token / bandwidth + SERVER_SECONDS_PER_TOKEN)
    )

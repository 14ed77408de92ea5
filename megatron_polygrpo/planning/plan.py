"""Whether a run fits its cluster, and what it will take there."""

import copy
import math
from dataclasses import dataclass

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.config.cards import CARDS, CPU, GIB, precision_problem
from megatron_polygrpo.config.resolve import colocated, resolve_auto, starts_servers
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.models.architecture import Architecture, check_layout
from megatron_polygrpo.planning import memory
from megatron_polygrpo.planning.memory import LearnerMemory, SamplerMemory
from megatron_polygrpo.planning.placement import devices_needed, roles
from megatron_polygrpo.planning.timing import (
    Seconds,
    Work,
    assumed_work,
    decoding_rounds,
    expected_batches,
    publish_bytes,
    step_seconds,
    stock_seconds,
)

PROCESS_BYTES = {"cuda": 8 * GIB, "cpu": 2 * GIB}  # libraries, and on a GPU the compilers
DISK_BYTES_PER_SECOND = 0.5e9  # from one node to a shared file system
ROLLOUT_BYTES_PER_TOKEN = 12
FULL_CONTEXTS = 8  # a cache that holds fewer starves its server


@dataclass
class Plan:
    """What a run takes on its cluster. Sizes are in bytes."""

    nodes: int
    per_node: int  # GPUs, or processes of a job on CPUs
    learner: LearnerMemory
    sampler: SamplerMemory
    gpu_peak: int
    host: int  # on the fullest node
    checkpoint: int
    disk: int
    seconds: Seconds
    stock: Seconds
    rounds: int
    publish_bytes: int
    batches: float  # of questions sampled for a step, refills included
    steps: int | None
    lead_seconds: int  # from the signal to stop until the checkpoint is safe
    problems: list[str]


def for_cluster(config: Config) -> Config:
    """The config as a job will run it. The machine that plans the job says nothing about the job's."""
    config = copy.deepcopy(config)
    on_gpu = config.run.device == "cuda" or (config.run.device == "auto" and config.cluster.gpus_per_node > 0)
    if on_gpu and not config.cluster.gpus_per_node:
        raise UserError("run.device=cuda, but cluster.gpus_per_node=0.")
    if on_gpu and config.rollout.backend == "auto":
        config.rollout.backend = "sglang"
    resolve_auto(config, "cuda" if on_gpu else "cpu")
    return config


def make_plan(config: Config, arch: Architecture, work: Work | None = None, problems: int | None = None) -> Plan:
    """`config` comes from `for_cluster`. `problems` is how many it trains on, where that is known."""
    check_layout(config, arch)
    work = work or assumed_work(config.prompt, config.rollout.max_new_tokens)
    cluster = config.cluster
    on_gpu = config.run.device == "cuda"
    devices = devices_needed(config)
    nodes = math.ceil(devices / cluster.gpus_per_node) if on_gpu else min(devices, cluster.nodes or 1)
    per_node = min(devices, cluster.gpus_per_node) if on_gpu else math.ceil(devices / nodes)
    first = roles(config, 0, nodes, per_node)
    card = CARDS[cluster.gpu] if on_gpu else CPU
    learner = memory.worst_stage(config, arch)
    sampler = memory.sampler_memory(config, arch, card.memory)
    seconds = step_seconds(config, arch, card, work, sampler.kv_cache)

    count = memory.parameters(arch)
    checkpoint = memory.CHECKPOINT_BYTES_PER_PARAMETER * memory.trained_parameters(config, arch)
    saved_here = len(first.ranks) * memory.CHECKPOINT_BYTES_PER_PARAMETER * learner.gradients // 4 // config.parallel.dp
    host = saved_here + (1 + per_node + 2 * starts_servers(config)) * PROCESS_BYTES[config.run.device]
    if not on_gpu:
        host += len(first.ranks) * sum(learner) + max(1, len(first.servers)) * sum(sampler)
    elif colocated(config):
        pinned = sum(getattr(learner, part) for part in memory.offloaded(config, arch, card.memory))
        host += len(first.ranks) * (pinned + PROCESS_BYTES["cuda"])

    train = config.train
    problems = problems or config.data.limit
    steps = train.steps or (problems and train.epochs * (problems // train.questions_per_step))
    # The next is written before an old one goes, and the best stays.
    kept = config.checkpoint.keep + 1 + bool(config.data.validation)
    kept = min(kept, math.ceil(steps / config.checkpoint.every)) if steps else kept
    batches = expected_batches(train.questions_per_step, config.method.max_refills, work)
    tokens = batches * config.responses_per_step * (work.prompt_tokens + work.response_tokens)
    rollouts = round((steps or 0) * tokens * ROLLOUT_BYTES_PER_TOKEN)
    plan = Plan(
        nodes=nodes,
        per_node=per_node,
        learner=learner,
        sampler=sampler,
        gpu_peak=_gpu_peak(config, arch, learner, sampler) if on_gpu else 0,
        host=host,
        checkpoint=checkpoint,
        disk=kept * checkpoint + memory.itemsize(config.train) * count + rollouts,
        seconds=seconds,
        stock=stock_seconds(config, arch, card, work, sampler.kv_cache),
        rounds=decoding_rounds(config.rollout, work),
        publish_bytes=publish_bytes(config, arch),
        batches=batches,
        steps=steps,
        # The update in hand ends, a periodic save may still be running, and then this one is written.
        lead_seconds=math.ceil(60 + 2 * (seconds.learn + seconds.publish + saved_here / DISK_BYTES_PER_SECOND)),
        problems=[],
    )
    plan.problems = _problems(config, arch, plan)
    return plan


def _gpu_peak(config: Config, arch: Architecture, learner: LearnerMemory, sampler: SamplerMemory) -> int:
    if not starts_servers(config):
        return sum(learner) + sum(sampler)
    learning = sum(learner) + (sampler.weights + sampler.overhead if colocated(config) else 0)
    # A cache that is sized to fill the card says nothing about how tight the fit is.
    cache = sampler.kv_cache if config.rollout.memory_fraction else 0
    resident = memory.resident_while_sampling(config, arch, CARDS[config.cluster.gpu].memory)
    return max(learning, sampler.weights + cache + sampler.overhead + resident)


def _problems(config: Config, arch: Architecture, plan: Plan) -> list[str]:
    cluster = config.cluster
    problems = []
    if cluster.node_memory_gib and plan.host > cluster.node_memory_gib * GIB:
        problems.append(f"A node needs {plan.host / GIB:.0f} GiB of host memory, and has {cluster.node_memory_gib}.")
    if config.run.device == "cuda":
        card = CARDS[cluster.gpu]
        least = FULL_CONTEXTS * memory.context_tokens(config, arch) * memory.kv_bytes_per_token(config, arch)
        if plan.gpu_peak > card.memory:
            problems.append(
                f"A GPU needs {plan.gpu_peak / GIB:.0f} GiB, and an {cluster.gpu} has {card.memory // GIB}."
            )
        if starts_servers(config) and plan.sampler.kv_cache < least:
            problems.append(f"A sampler has no room for {least / GIB:.1f} GiB of KV cache. Raise rollout.tp.")
        if problem := precision_problem(config.train, cluster.gpu, card.capability):
            problems.append(problem)
    return problems

"""Which layout suits a number of GPUs best, and what would fit where none does."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.config.cards import CARDS, GIB
from megatron_polygrpo.config.reading import as_text
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.planning.plan import Plan, make_plan
from megatron_polygrpo.planning.timing import Work

PROPOSAL_HEADROOM = 0.9  # activations are estimated, so a proposed layout leaves room
LORA = {"train.lora_rank": 32}
MOST_GPUS = 512
type Settings = dict[str, Any]


def propose(config: Config, arch: Architecture, gpus: int, work: Work) -> list[str]:
    """The settings of the fastest layout that fits: on shared GPUs, or failing that, with some for the samplers."""
    missed: list[Plan] = []
    for sampling_gpus in _sampling_gpus(config, gpus):
        plans = list(_plans(config, arch, gpus, sampling_gpus, work))
        if fitting := [(plan.seconds.step, layout) for layout, plan in plans if not plan.problems]:
            _, layout = min(fitting, key=lambda pair: pair[0])
            return _as_words(layout | {"rollout.memory_fraction": None})
        missed += [plan for _, plan in plans]
    nearest = min(missed, key=lambda plan: (len(plan.problems), plan.gpu_peak), default=None)
    reason = " ".join(nearest.problems) if nearest else "The model's heads and layers do not divide among them."
    advice = as_advice(what_would_fit(config, arch, gpus, work))
    raise UserError(f"No layout of this model fits {gpus} {config.cluster.gpu} GPUs. In the nearest: {reason}{advice}")


def what_would_fit(config: Config, arch: Architecture, gpus: int, work: Work) -> list[str]:
    """Things to add to the command. Each has been planned, and is the smallest change of its kind that fits."""

    def first(changes: Sequence[Settings], counts: Sequence[int]) -> list[str]:
        for change, count in itertools.product(changes, counts):
            if _fits(_with(config, change), arch, count, work):
                return [" ".join([*_as_words(change), f"--gpus {count}"])]
        return []

    if same := first([{}], [gpus]):
        return same
    per_node = config.cluster.gpus_per_node
    sizes = {1, 2, 4, *(per_node * nodes for nodes in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64))}
    more = sorted(count for count in sizes if gpus < count <= MOST_GPUS)
    memory = CARDS[config.cluster.gpu].memory
    larger = sorted((name for name in CARDS if CARDS[name].memory > memory), key=lambda name: CARDS[name].memory)
    limit = config.rollout.max_new_tokens
    found = first([{"train.precision": "bf16"}], [gpus]) if config.train.precision == "fp8" else []
    if not config.train.lora_rank:
        found += first([LORA], [gpus, *more])
    found += first([{}], more)
    found += first([{"cluster.gpu": name} for name in larger], [gpus])
    if config.method.beta:
        found += first([{"method.beta": 0}], [gpus])
    return found + first([{"rollout.max_new_tokens": limit // part} for part in (2, 4) if limit >= 1024 * part], [gpus])


def as_advice(changes: Sequence[str]) -> str:
    return "\n  ".join(["\nIt would fit with any one of these:", *changes]) if changes else ""


def _fits(config: Config, arch: Architecture, gpus: int, work: Work) -> bool:
    return any(
        not plan.problems
        for sampling_gpus in _sampling_gpus(config, gpus)
        for _, plan in _plans(config, arch, gpus, sampling_gpus, work, frugal=True)
    )


def _sampling_gpus(config: Config, gpus: int) -> list[int]:
    """How many the samplers might have to themselves. At 0 they share, and so cannot run a step ahead."""
    apart = sorted({gpus // 8, gpus // 4, gpus // 2} - {0})
    return apart if config.rollout.max_staleness else [0, *apart]


def _plans(
    config: Config, arch: Architecture, gpus: int, sampling_gpus: int, work: Work, frugal: bool = False
) -> Iterator[tuple[Settings, Plan]]:
    for layout in _layouts(gpus, sampling_gpus, config.cluster.gpus_per_node, frugal):
        try:
            plan = make_plan(_with(config, layout | {"rollout.memory_fraction": None}), arch, work)
        except UserError:
            continue
        if not plan.problems and plan.gpu_peak > PROPOSAL_HEADROOM * CARDS[config.cluster.gpu].memory:
            plan.problems.append(f"A GPU needs {plan.gpu_peak / GIB:.0f} GiB, nearly all that it has.")
        yield layout, plan


def _with(config: Config, settings: Settings) -> Config:
    changed = Config(**{name: copy.copy(section) for name, section in vars(config).items()})
    for key, value in settings.items():
        section, name = key.split(".")
        setattr(getattr(changed, section), name, value)
    return changed


def _as_words(settings: Settings) -> list[str]:
    return [f"{key}={as_text(value)}" for key, value in settings.items()]


def _layouts(gpus: int, sampling_gpus: int, per_node: int, frugal: bool) -> Iterator[dict[str, Any]]:
    """With no `sampling_gpus`, learner and samplers share them all. `frugal` tries only the smallest micro-batch."""
    learning = gpus - sampling_gpus
    serving = sampling_gpus or gpus
    in_node = [size for size in range(1, 9) if min(gpus, per_node) % size == 0]
    placement, transport = ("separate", "group") if sampling_gpus else ("shared", "ipc")
    batches = [(4096, True)] if frugal else list(itertools.product((16384, 8192, 4096), (False, True)))
    choices = itertools.product(in_node, range(1, 17), in_node, batches)
    for tp, pp, server_tp, (tokens, recompute) in choices:
        if learning % (tp * pp) == 0 and learning % server_tp == 0 and serving % server_tp == 0:
            yield {
                "parallel.tp": tp,
                "parallel.pp": pp,
                "parallel.dp": learning // (tp * pp),
                "parallel.stage_layers": [],
                "rollout.tp": server_tp,
                "rollout.replicas": serving // server_tp,
                "rollout.placement": placement,
                "rollout.transport": transport,
                "train.micro_batch_tokens": tokens,
                "train.recompute": recompute,
            }

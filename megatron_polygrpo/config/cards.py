"""The GPUs that the plan knows, and what each generation can do."""

from typing import NamedTuple

from megatron_polygrpo.config.settings import TrainConfig

GIB = 1 << 30
AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)  # compute capabilities


class Card(NamedTuple):
    """A GPU's data sheet, in bytes and per second."""

    memory: int
    flops: float  # dense BF16
    bandwidth: float
    host_bandwidth: float  # to pinned memory, with the node's other GPUs copying too
    capability: tuple[int, int]


CARDS = {
    "b200": Card(178 * GIB, 2250e12, 8.0e12, 25e9, BLACKWELL),
    "h100": Card(79 * GIB, 989e12, 3.35e12, 25e9, HOPPER),
    "h200": Card(139 * GIB, 989e12, 4.8e12, 25e9, HOPPER),
    "a100": Card(79 * GIB, 312e12, 2.0e12, 12e9, AMPERE),
    "a100-40": Card(39 * GIB, 312e12, 1.55e12, 12e9, AMPERE),
    "l40s": Card(44 * GIB, 362e12, 0.86e12, 12e9, ADA),
}
CPU = Card(0, 3e11, 3e10, 3e10, (0, 0))  # a few cores


def precision_problem(train: TrainConfig, card: str, capability: tuple[int, int]) -> str | None:
    """Why this card cannot train in this precision, if it cannot."""
    if capability < AMPERE:
        return f"The {card} has no BF16 and no fused attention. Use an A100 or a newer card."
    if train.precision == "fp8" and capability < ADA:
        return f"The {card} has no FP8. Use train.precision=bf16."
    if train.precision == "fp8" and train.fp8_recipe == "blockwise" and capability < HOPPER:
        return f"The {card} has no blockwise FP8. Use train.fp8_recipe=tensorwise."
    return None

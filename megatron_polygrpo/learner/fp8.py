"""When Transformer Engine quantises the weights: once for each update."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core.models.hybrid.hybrid_model import HybridModel


def keep_quantised_weights(model: HybridModel) -> None:
    """A "first" micro-batch quantises the weights anew, and also overwrites the gradient.

    Megatron has one in every call of its schedule, and a step makes several calls. So none is first, and a layer
    quantises when it finds nothing kept.
    """

    def never_first(layer: Any, _: Any) -> None:
        layer.is_first_microbatch = False

    for layer in model.modules():
        if hasattr(layer, "is_first_microbatch"):
            layer.register_forward_pre_hook(never_first)


def forget_quantised_weights(model: HybridModel) -> None:
    """Must come before the weights change."""
    for layer in model.modules():
        getattr(layer, "_fp8_workspaces", {}).clear()


@contextmanager
def fp8_off(model: HybridModel) -> Iterator[None]:
    settings = model.decoder.config
    fp8, settings.fp8 = settings.fp8, None
    try:
        yield
    finally:
        settings.fp8 = fp8

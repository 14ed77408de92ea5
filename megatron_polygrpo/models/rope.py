"""A layer's rotary position embedding, as Transformers reads it from config.json."""

import math
from typing import Any, NamedTuple

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.models.families import HfConfig

ORIGINAL_LENGTH = "original_max_position_embeddings"
# For each type, the values that decide its frequencies.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH),
    "yarn": ("factor", ORIGINAL_LENGTH, "beta_fast", "beta_slow"),
}


class Rope(NamedTuple):
    """Frequencies, and a magnitude by which queries and keys are both multiplied."""

    base: float
    kind: str = "default"
    scaling: tuple[float, ...] = ()  # the values that SCALINGS names
    magnitude: float = 1.0

    @property
    def hf_parameters(self) -> HfConfig:
        named = dict(zip(SCALINGS[self.kind], self.scaling, strict=True))
        return {"rope_type": self.kind, "rope_theta": self.base, **named}


def positive(values: HfConfig, name: str, default: float | None = None, kind: Any = int | float) -> Any:
    """A number of config.json's. `default` is what a null means."""
    value = default if values.get(name) is None else values[name]
    require(isinstance(value, kind) and 0 < value < math.inf, f"{name} is missing, or is not a positive number.")
    return value


def read_rope(given: HfConfig, hf: HfConfig) -> Rope:
    """`given` is one type of layer's `rope_parameters`, and `hf` the whole config."""
    kind = str(given.get("rope_type", given.get("type", "default")))
    require(kind in SCALINGS, f"RoPE scaling of type {kind} is not supported.")
    is_partial = given.get("partial_rotary_factor", hf.get("partial_rotary_factor")) not in (1, None)
    require(not is_partial, "partial_rotary_factor is not supported.")
    require(given.get("truncate", True), "YaRN's truncate=false is not supported.")
    length = hf["max_position_embeddings"]
    defaults = {ORIGINAL_LENGTH: length, "beta_fast": 32, "beta_slow": 1}
    if kind == "yarn":
        defaults["factor"] = length / positive(given, ORIGINAL_LENGTH, length)
    if ORIGINAL_LENGTH in hf:
        given = given | {ORIGINAL_LENGTH: hf[ORIGINAL_LENGTH]}
    scaling = tuple(positive(given, name, defaults.get(name)) for name in SCALINGS[kind])
    rope = Rope(positive(given, "rope_theta"), kind, scaling)
    if kind != "yarn":
        return rope
    magnitude = yarn_magnitude(scaling[0])
    if given.get("mscale") and given.get("mscale_all_dim"):
        above, below = (yarn_magnitude(scaling[0], positive(given, name)) for name in ("mscale", "mscale_all_dim"))
        magnitude = above / below
    return rope._replace(magnitude=positive(given, "attention_factor", magnitude))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(1.0, factor))

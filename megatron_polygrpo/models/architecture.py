"""A model's shape, from its config.json alone, and the layouts that it allows."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.config.settings import Config, ParallelConfig
from megatron_polygrpo.models.families import FAMILIES, FULL, SLIDING, Family, HfConfig
from megatron_polygrpo.models.rope import Rope, positive, read_rope

# What a config with a vision tower says of its text model outside `text_config`.
SHARED_WITH_TEXT = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "quantization_config")
MAX_LAYERS = 1000


class Attention(NamedTuple):
    """One layer's."""

    rope: Rope
    scale: float  # of the scores, but for the RoPE's magnitude
    window: int | None = None  # how many tokens each sees, itself among them


@dataclass(frozen=True)
class Architecture:
    """A model's family and sizes."""

    model_type: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    norm_epsilon: float
    attention: tuple[Attention, ...]  # of each layer
    tied: bool  # the embedding is the output layer too
    config: HfConfig = field(default_factory=dict, compare=False)  # the config.json of the text model alone
    has_vision_tower: bool = field(default=False, compare=False)

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def has_windows(self) -> bool:
        return any(attention.window for attention in self.attention)

    def vocab_rows(self, tp: int) -> int:
        """Rows of the embedding on each rank. The last ranks' may end in padding."""
        return math.ceil(self.vocab / tp)


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    written = read_json(path)
    try:
        return _architecture(written)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{path}: its windows, RoPE or text_config are not as Transformers has them: {error}") from None


def _text_config(written: HfConfig) -> HfConfig:
    for kind, family in FAMILIES.items():
        if family.with_vision and written.get("model_type") == family.with_vision:
            shared = {key: written[key] for key in SHARED_WITH_TEXT if written.get(key) is not None}
            return (
                (written.get("text_config") or {}) | shared | {"model_type": kind, "architectures": [family.hf_class]}
            )
    return written


def _architecture(written: HfConfig) -> Architecture:
    config = _text_config(written)
    kind = str(config.get("model_type"))
    require(kind in FAMILIES, f"the architecture is {kind}; only {', '.join(FAMILIES)} are supported.")
    require(not config.get("quantization_config"), "the model is quantised. Use its unquantised original.")
    family = FAMILIES[kind]
    hf = family.defaults | family.required | config
    for key, value in (family.required | {"architectures": [family.hf_class]}).items():
        require(hf.get(key) in (value, None), f"{key}={hf.get(key)} is not supported.")

    def count(name: str, default: int | None = None) -> int:
        return positive(hf, name, default, int)

    layers, hidden, heads = count("num_hidden_layers"), count("hidden_size"), count("num_attention_heads")
    require(layers <= MAX_LAYERS, f"num_hidden_layers is {layers}, and the limit is {MAX_LAYERS}.")
    kv_heads = count("num_key_value_heads", heads)
    require(heads % kv_heads == 0, "num_key_value_heads must divide num_attention_heads.")
    head_dim = count("head_dim", hidden // heads)
    max_positions = count("max_position_embeddings")
    scale = (positive(hf, family.score_divisor) if family.score_divisor else head_dim) ** -0.5
    layer_types = family.layer_types(hf, layers)
    require(
        len(layer_types) == layers and set(layer_types) <= {FULL, SLIDING},
        f"layer_types must say {FULL} or {SLIDING} for each of the {layers} layers.",
    )
    attention = {
        name: Attention(
            read_rope(family.rope(hf, name), hf), scale, count("sliding_window") if name == SLIDING else None
        )
        for name in set(layer_types)
    }
    return Architecture(
        model_type=kind,
        layers=layers,
        hidden=hidden,
        ffn=count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=count("vocab_size"),
        max_positions=max_positions,
        norm_epsilon=positive(hf, "rms_norm_eps"),
        attention=tuple(attention[name] for name in layer_types),
        tied=bool(hf["tie_word_embeddings"]),
        config=config,
        has_vision_tower=config is not written,
    )


def stage_layers(arch: Architecture, parallel: ParallelConfig) -> list[range]:
    """The layers of each pipeline stage. Left-over layers avoid the last stage, which also runs the head."""
    even, extra = divmod(arch.layers, parallel.pp)
    counts = parallel.stage_layers or [even + (stage < extra) for stage in range(parallel.pp)]
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(len(counts))]


def check_layout(config: Config, arch: Architecture) -> None:
    parallel, rollout = config.parallel, config.rollout
    shared_out = {"attention heads": arch.heads, "key-value heads": arch.kv_heads, "feed-forward units": arch.ffn}
    for name, count in shared_out.items():
        require(count % parallel.tp == 0, f"parallel.tp={parallel.tp} does not divide the model's {count} {name}.")
        copied = name == "key-value heads" and rollout.tp % count == 0
        require(count % rollout.tp == 0 or copied, f"rollout.tp={rollout.tp} does not divide the {count} {name}.")
    require(parallel.pp <= arch.layers, f"parallel.pp={parallel.pp} exceeds the model's {arch.layers} layers.")
    if counts := parallel.stage_layers:
        require(
            len(counts) == parallel.pp and sum(counts) == arch.layers and min(counts) > 0,
            f"parallel.stage_layers={counts} must share {arch.layers} layers among parallel.pp={parallel.pp} stages.",
        )
    require(
        rollout.max_new_tokens + 2 < arch.max_positions,
        f"rollout.max_new_tokens={rollout.max_new_tokens} leaves no room for a prompt "
        f"in the model's context of {arch.max_positions} tokens.",
    )
    if config.train.precision == "fp8":
        for name, width in {"feed-forward": arch.ffn // parallel.tp, "hidden": arch.hidden}.items():
            require(width % 16 == 0, f"train.precision=fp8 needs a {name} width per rank divisible by 16, not {width}.")


def prompt_limit(config: Config, arch: Architecture) -> int:
    # SGLang keeps two positions of the context for itself.
    return min(config.rollout.max_prompt_tokens, arch.max_positions - config.rollout.max_new_tokens - 2)

"""A PEFT folder's adapter_config.json. Imports no torch."""

import re
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Each makes an adapter more than the sum of the base and B x A. So do most of the `use_*` and `*_config` options.
BEYOND_PLAIN = re.compile(
    r"use_(?!rslora)\w+|(?!eva_|runtime_|megatron_)\w+_config|modules_to_save|trainable_token_indices|lora_bias"
    r"|layer_replication|target_parameters|alora_invocation_tokens|fan_in_fan_out"
)
KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and others start by changing the base's weights
REMEDY = "Merge it with PEFT's merge_and_unload, and give the folder that you save."


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Refuses all but plain LoRA. A key that is left out has PEFT's default."""
    path = folder / ADAPTER_CONFIG
    config: dict[str, Any] = {"bias": "none", "init_lora_weights": True, "lora_alpha": 8} | read_json(path)
    allowed: dict[str, Any] = {
        "peft_type": ["LORA"],
        "task_type": ["CAUSAL_LM", None],
        "bias": ["none"],
        "init_lora_weights": KEEPS_BASE,
    }
    refused = [key for key, values in allowed.items() if config.get(key) not in values]
    refused += [key for key, value in config.items() if value and BEYOND_PLAIN.fullmatch(key)]
    if refused:
        raise UserError(f"{path}: {refused[0]}={config.get(refused[0])} is not supported. {REMEDY}")
    base = config.get("base_model_name_or_path")
    require(isinstance(base, str) and bool(base), f"{path}: base_model_name_or_path must name the adapter's model.")
    alphas = [config["lora_alpha"], *dict(config.get("alpha_pattern") or {}).values()]
    require(all(isinstance(alpha, int | float) for alpha in alphas), f"{path}: lora_alpha is not a number.")
    return config


def adapter_scale(config: dict[str, Any], module: str, rank: int) -> float:
    """Of B x A, in the module that PEFT names so."""
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config["lora_alpha"])
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)

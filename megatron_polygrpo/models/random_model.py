"""Models with random weights, for the self-test and the benchmarks."""

import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import pre_tokenizers
from torch import Tensor
from transformers import Qwen2Tokenizer

from megatron_polygrpo.base.files import write_json
from megatron_polygrpo.models.hf_folder import plan_shards, write_shard
from megatron_polygrpo.models.locate import Model, locate_model
from megatron_polygrpo.models.weight_map import weight_map

CHAT = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
BYTE_TOKENS = 259  # 256 bytes and three control tokens, the last of which ends a turn


def write_byte_tokenizer(folder: Path) -> None:
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + specials)}
    tokenizer = Qwen2Tokenizer(vocab, [], eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"])
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)


def write_random_model(
    folder: Path, shape: dict[str, Any], dtype: torch.dtype, spread: float = 0.02, seed: int = 0
) -> Model:
    """`shape` is its config.json. Drawing every weight would take minutes at 7B, so one stretch of noise repeats."""
    folder.mkdir(parents=True)
    write_json(folder / "config.json", shape | {"bos_token_id": BYTE_TOKENS - 3, "eos_token_id": BYTE_TOKENS - 1})
    write_byte_tokenizer(folder)
    model = locate_model(str(folder))
    shapes = {name: size for weight in weight_map(model.arch) for name, size in weight.sources.items()}
    generator = torch.Generator().manual_seed(seed)
    noise = (torch.randn(10_000_019, generator=generator) * spread).to(dtype)  # a prime, so that no two rows are alike

    def tensor(name: str) -> Tensor:
        count, shift = math.prod(shapes[name]), int(torch.randint(len(noise), (), generator=generator))
        values = noise.roll(shift).repeat(math.ceil(count / len(noise)))[:count].view(shapes[name])
        return values + 1 if "norm" in name and not model.arch.family.zero_centred_norms else values.clone()

    for path, names in plan_shards([(name, size, dtype) for name, size in shapes.items()], folder).items():
        write_shard(path, {name: tensor(name) for name in names})
    return model

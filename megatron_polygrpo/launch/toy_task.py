"""A small random model that runs a real one's kernels, and questions and rewards to train it on."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import torch

from megatron_polygrpo.base.files import write_text
from megatron_polygrpo.base.records import Problem, Response
from megatron_polygrpo.models.architecture import LLAMA3_ROPE, Architecture
from megatron_polygrpo.models.random_model import write_random_model

FFN_PER_RANK = 1280  # up to 1,024 columns, Megatron has another SwiGLU kernel than real models get
# A micro-batch then has more response tokens than a chunk of the head, and a step has several micro-batches.
QUESTIONS = 12
RESPONSE_TOKENS = 48
MICRO_BATCH_TOKENS = 2048


def even_tokens(problem: Problem, response: Response) -> float:
    """A random model learns this in a few steps."""
    return float((response.completion.tokens % 2 == 0).mean())


def lottery(problem: Problem, response: Response) -> float:
    """No model can learn this, so its groups never tie and its gradient never vanishes."""
    return zlib.crc32(str(response.prompt.seed).encode()) / 2**32


def toy_shape(like: Architecture, tp: int, pp: int) -> dict[str, Any]:
    """A config.json with the family, heads, tying and RoPE of `like`, and widths that suit FP8 at this `tp`."""
    shape = {
        "model_type": like.model_type,
        "architectures": [like.family.hf_class],
        "vocab_size": 320,
        "hidden_size": 128 * max(2, tp),
        "intermediate_size": FFN_PER_RANK * tp,
        "num_hidden_layers": max(2, pp),
        "head_dim": like.head_dim,
        "num_attention_heads": tp * like.heads // like.kv_heads,
        "num_key_value_heads": tp,
        "tie_word_embeddings": like.tied,
        "max_position_embeddings": like.max_positions,
        "rms_norm_eps": like.norm_epsilon,
        "rope_theta": like.rope_base,
        "sliding_window": None,
    }
    if like.model_type == "llama":  # Transformers wants its width to be a multiple of its heads
        shape["hidden_size"] = math.lcm(128 * max(2, tp), tp * like.heads // like.kv_heads)
    if like.llama3_rope:
        shape["rope_scaling"] = {"rope_type": "llama3", **dict(zip(LLAMA3_ROPE, like.llama3_rope, strict=True))}
    return shape


def toy_settings(folder: Path, shape: dict[str, Any], reward: str, dp: int = 1, seed: int = 0) -> list[str]:
    """Writes the model and the questions. `reward` is a function of this file."""
    spread = 0.5 / math.sqrt(shape["hidden_size"])
    write_random_model(folder / "model", shape, torch.bfloat16, spread, seed)
    questions = QUESTIONS * math.ceil(dp / 2)
    rows = ({"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(4 * questions))
    write_text(folder / "problems.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return [
        f"model.path={folder / 'model'}",
        f"data.train={folder / 'problems.jsonl'}",
        f"run.dir={folder / 'run'}",
        f"run.seed={seed}",
        "prompt.template={question}{instruction}",
        "method.free=5",  # a random model obeys no instruction
        "method.constrained=0",
        f"reward.custom={__name__}:{reward}",
        "train.lr=1e-3",
        f"train.questions_per_step={questions}",
        f"train.micro_batch_tokens={MICRO_BATCH_TOKENS}",
        f"rollout.max_new_tokens={RESPONSE_TOKENS}",
        "rollout.max_prompt_tokens=256",
    ]

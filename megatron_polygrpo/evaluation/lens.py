"""The logit lens: the script of the token that each layer would write next, were it the last."""

from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import regex
import torch
from transformers import AutoModelForCausalLM

from megatron_polygrpo.base.files import read_json_lines, write_json
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.distributed.signals import check_stop
from megatron_polygrpo.evaluation.folder import LENS, RESPONSES, Row
from megatron_polygrpo.models.locate import Model

RESPONSES_READ, TOKENS_READ = 16, 256  # for each language, and of each response
SCRIPTS = {
    **{name: rf"\p{{{name}}}" for name in ("Thai", "Bengali", "Telugu", "Devanagari", "Arabic", "Hangul")},
    "Kana": r"[\p{Hiragana}\p{Katakana}]",
    **{name: rf"\p{{{name}}}" for name in ("Han", "Cyrillic", "Latin")},
    "other letters": r"\p{L}",
    "part of a character": "\ufffd",
}


def script_of(text: str) -> str:
    return next((name for name, pattern in SCRIPTS.items() if regex.search(pattern, text)), "no letters")


@torch.no_grad()
def save_lens(model: Model, prompter: Prompter, folder: Path, dtype: str, device: str) -> None:
    network = AutoModelForCausalLM.from_pretrained(model.folder, dtype=dtype).to(device)
    script = cache(lambda token: script_of(prompter.tokenizer.decode([token], skip_special_tokens=True)))
    counts: dict[str, list[Counter[str]]] = {}
    for label, rows in sorted(_choose_responses(folder).items()):
        counts[label] = [Counter() for _ in range(model.arch.layers)]
        for row in rows:
            check_stop()
            prompt = prompter.prompts(row["question"], [row["language"]], [0])[0].tokens.tolist()
            ids = torch.tensor([prompt + row["response_ids"][:TOKENS_READ][:-1]], device=network.device)
            _, *inner, last = network.model(ids, output_hidden_states=True, use_cache=False).hidden_states
            # Transformers has already normalised the last state.
            for layer, state in zip(counts[label], [*map(network.model.norm, inner), last], strict=True):
                layer.update(map(script, network.lm_head(state[0, len(prompt) - 1 :]).argmax(1).tolist()))
    write_json(folder / LENS, counts)


def _choose_responses(folder: Path) -> dict[str, list[Row]]:
    """Those to the first problems, whatever order they arrived in."""
    chosen = defaultdict[str, list[Row]](list)
    for row in read_json_lines(folder / RESPONSES):
        if row["condition"] in ("free", "matrix"):
            label = f"asked for {row['language']}" if row["language"] else f"free, to {row['question_language']}"
            chosen[label].append(row)
            chosen[label].sort(key=lambda r: (r["sample"], r["problem"], r["benchmark"], r["question_language"]))
            del chosen[label][RESPONSES_READ:]
    return chosen

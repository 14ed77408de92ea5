"""The masks of method.script_constrained."""

import numpy as np
import pytest
import regex
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.data.scripts import script_masks, scripts_of, token_bytes
from tests.shared import DATA, needs_data

STOP = 256
# Beside single bytes: whole words, and tokens that begin or end within a character.
PIECES = [b" the", b"Thinking", b"[Th", "да".encode(), "д".encode() + b"\xd0", b"\xb0 a", "中文".encode()[1:4]]
TOKENS = [*(bytes([byte]) for byte in range(256)), b"", b"", *PIECES]


@pytest.fixture(scope="module")
def built():
    return script_masks(["ru", "zh", "ja", "th", "bn", "de"], TOKENS, [STOP], ["\nUser:"])


def can_write(masks, state, tokens):
    for token in tokens:
        if not masks.allowed(state)[token]:
            return False
        state = masks.after(state, [token])
    return True


@pytest.mark.parametrize(
    ("language", "text", "allowed"),
    [
        ("ru", "[Thinking]\nПусть x = 3 × 4 ≤ 12 €, «да» — 50%.\n#### 12", True),
        ("zh", r"<think>设 π=\frac{a}{2}，得（B）。</think>\boxed{\sqrt{2}}", True),
        ("ja", "りんごは３つ、コーヒーは二杯。\nUser:", True),
        ("bn", "উত্তর ১৮।", True),
        ("de", "Fünf Äpfel heißen so.", True),
        ("ru", "Ответ is 5", False),
        ("ru", "Да Thinking", False),
        ("ru", "Да [Think]", False),
        ("ru", r"Да \answer", False),
        ("ru", "[Thinking]\n2 + 2", False),
        ("ru", "", False),
        ("ru", "[Thinking]\n[Thinking]\nДа", False),
        ("zh", "买賣", False),
        ("ru", "Да é", False),  # it shares its first byte with ×
        ("zh", "买りんご", False),  # and these with 。
        ("th", "উত্তর", False),  # and these with Thai
        ("de", "да", False),
    ],
)
def test_what_a_script_can_write(built, language, text, allowed):
    masks, states = built
    assert can_write(masks, states[language], [*text.encode(), STOP]) == allowed


@pytest.mark.parametrize(("language", "script"), [("ru", "Cyrillic"), ("zh", "Han"), ("th", "Thai")])
def test_any_path_through_the_mask_is_whole_characters_of_the_script(built, language, script):
    masks, states = built
    rng = np.random.default_rng(0)
    state, text = states[language], b""
    for _ in range(3000):
        allowed = masks.allowed(state)
        assert not allowed[STOP + 1], "a control token"
        if allowed[STOP]:
            whole = text.decode()
        allowed[STOP] = False
        token = int(rng.choice(np.flatnonzero(allowed)))
        state, text = masks.after(state, [token]), text + TOKENS[token]
    assert regex.search(rf"\p{{{script}}}", whole)
    assert not regex.search(rf"(?V1)[\p{{Lo}}--\p{{scx={script}}}]|(?<![\\{{\[</\na-zA-Z])[a-zA-Z]{{2}}", whole)


def test_a_tag_decides_the_script():
    found = [scripts_of(tag) for tag in ("sr", "sr-Latn", "zh-Hant", "pt-BR", "ko")]
    assert found == [("Cyrl",), ("Latn",), ("Hant",), ("Latn",), ("Hang", "Hani")]


def test_a_sentencepiece_vocabulary_is_read_and_one_with_no_bytes_is_refused():
    inner = Tokenizer(models.BPE({"</s>": 0, "<0xD0>": 1, "▁да": 2}, []))
    with pytest.raises(UserError, match="any byte"):
        token_bytes(PreTrainedTokenizerFast(tokenizer_object=inner), 4)
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    assert token_bytes(tokenizer, 4) == [b"", b"\xd0", " да".encode(), b""]


@needs_data
def test_qwens_own_tokens_of_a_response_are_allowed():
    tokenizer = AutoTokenizer.from_pretrained(DATA / "qwen2.5", tokenizer_type="qwen2")
    tokens = token_bytes(tokenizer, 152064)
    masks, states = script_masks(["te"], tokens, [tokenizer.eos_token_id])
    text = "[Thinking]\nజానెట్ 16 - 3 = 13 గుడ్లు, $x \\times 2$.\n#### 18"
    ids = tokenizer.encode(text)
    assert b"".join(tokens[token] for token in ids) == text.encode()
    assert can_write(masks, states["te"], [*ids, tokenizer.eos_token_id])
    assert not can_write(masks, states["te"], tokenizer.encode("The answer"))

"""Turns questions into token ids through the model's own chat template, and sampled ids back into text."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Sequence
from datetime import date
from itertools import product
from pathlib import Path

import numpy as np
import transformers
from jinja2 import TemplateError
from transformers import AutoTokenizer

from megatron_polygrpo.algorithm.prompts import conversation, draw_wordings, first_words
from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.base.records import Completion, Problem, Prompt
from megatron_polygrpo.base.stop_strings import StopStrings, cut_at_stop
from megatron_polygrpo.base.styles import STYLES, opens_thinking
from megatron_polygrpo.base.token_masks import Constraint, TokenMasks
from megatron_polygrpo.config.settings import PromptConfig
from megatron_polygrpo.data.scripts import script_masks, token_bytes

log = logging.getLogger(__name__)

# For chat templates that print today's date, which would change a run's prompts overnight. It is Llama 3.1's own.
TEMPLATE_DATE = date(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant: "}  # in a base model's plain prompt
# Qwen3's and DeepSeek-R1's templates drop the thinking of earlier turns, and a worked example is there to show it.
_HIDDEN_TAG = "\0tag\0>"
_PROBE = "Janet has 3 eggs\nWie groß ist привет 你好"


class Prompter:
    """A model's tokenizer, with the run's prompt."""

    def __init__(self, folder: Path, config: PromptConfig, vocab: int, config_folder: Path | None = None) -> None:
        """`config_folder` has the model's config.json, where the tokenizer's folder is an adapter's."""
        self.config = config
        self.vocab = vocab
        self.masks: TokenMasks | None = None
        self._first_states: dict[str, int] = {}
        # Given no files, Transformers builds an empty tokenizer and raises nothing.
        files = ("tokenizer.json", "vocab.json", "tokenizer.model")
        require(any((folder / name).exists() for name in files), f"{folder} has no tokenizer: none of {files}.")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The tokenizer in {folder} did not load: {error}") from None
        self._check_round_trip(folder)
        self.is_chat = bool(self.tokenizer.chat_template)
        template = self.tokenizer.get_chat_template() if self.is_chat else ""
        self.template = _TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)
        # A base model does not know when its turn is over.
        self.stop_strings = StopStrings([] if self.is_chat else ["\nUser:"], self.tokenizer.decode)
        if not self.is_chat:
            log.warning("The model in %s has no chat template, so it gets a plain prompt.", folder)
        require(
            config.thinking is None or "enable_thinking" in template,
            f"prompt.thinking is set, but the model in {folder} has no chat template with enable_thinking. Unset it.",
        )
        self.specials = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        files_with_stops = [(config_folder or folder) / name for name in ("config.json", "generation_config.json")]
        stops = [read_json(path).get("eos_token_id") for path in files_with_stops if path.exists()]
        stops.append(self.tokenizer.eos_token_id)
        self.stop_ids = sorted({i for ids in stops for i in (ids if isinstance(ids, list) else [ids]) if i is not None})
        require(bool(self.stop_ids), f"The model in {folder} names no eos_token_id, so no response could end.")

    def constrain(self, languages: Sequence[str]) -> None:
        """From now on, a response that is asked for in one of these can use only its script."""
        tokens = token_bytes(self.tokenizer, self.vocab)
        self.masks, self._first_states = script_masks(languages, tokens, self.stop_ids, self.stop_strings.strings)

    def prompts(self, question: str, languages: Sequence[str | None], seeds: Sequence[int]) -> list[Prompt]:
        return self._prompts(question, languages, draw_wordings(self.config, languages, seeds[0]), seeds)

    def decode(self, tokens: np.ndarray) -> str:
        """For grading and reading only. Ids that the tokenizer lacks, as the padding of Qwen's head, give no text."""
        ids = tokens.tolist()
        ids = ids[:-1] if ids[-1] in self.stop_ids else ids
        # Some tokenizers count the thinking tags among their control tokens.
        text = self.tokenizer.decode([i for i in ids if self.specials.get(i) in (None, "<think>", "</think>")])
        return cut_at_stop(text, self.stop_strings.strings)

    def read(self, completion: Completion) -> tuple[str, int | None]:
        """Its text, and its length in tokens."""
        return self.decode(completion.tokens), len(completion.tokens)

    def usable(self, problems: Sequence[Problem], languages: Sequence[str | None], limit: int) -> list[int]:
        """The problems whose prompts are at most `limit` tokens in every language. The others are reported."""

        asked, wordings = zip(*product(languages, range(self.config.wordings)), strict=True)

        def longest(question: str) -> int:
            return max(len(prompt.tokens) for prompt in self._prompts(question, asked, wordings, [0] * len(asked)))

        frame = longest("") + 16  # tokens can split differently where the question meets the template
        control = re.compile("|".join(map(re.escape, self.specials.values())) or "(?!)")
        kept: list[int] = []
        left_out: dict[str, list[str]] = {}
        for index, problem in enumerate(problems):
            # A token is at least a byte, so most questions need no tokenizing.
            at_most = frame + len(unicodedata.normalize("NFC", problem.question).encode())
            if control.search(problem.question):
                left_out.setdefault("hold one of the model's control tokens", []).append(problem.place)
            elif at_most > limit and longest(problem.question) > limit:
                reason = f"make a prompt of over {limit} tokens (see rollout.max_prompt_tokens and max_new_tokens)"
                left_out.setdefault(reason, []).append(problem.place)
            else:
                kept.append(index)
        for reason, places in left_out.items():
            more = ", ..." if len(places) > 10 else ""
            log.warning("Left out %d questions that %s: %s%s", len(places), reason, ", ".join(places[:10]), more)
        return kept

    def fingerprint(self) -> str:
        content = (sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template, self.stop_ids)
        return hashlib.sha256(repr(content).encode()).hexdigest()

    def _prompts(
        self, question: str, languages: Sequence[str | None], wordings: Sequence[int], seeds: Sequence[int]
    ) -> list[Prompt]:
        texts = [self._render(question, *asked) for asked in zip(languages, wordings, strict=True)]
        prefixes = [self._prefix(text, language) for text, language in zip(texts, languages, strict=True)]
        whole = [text + prefix for text, prefix in zip(texts, prefixes, strict=True)]
        # A chat template writes its own first token.
        encoded = self.tokenizer(whole, add_special_tokens=not self.is_chat)["input_ids"]
        require(max(map(max, encoded)) < self.vocab, "The tokenizer has ids beyond the model's vocab_size.")
        return [
            Prompt(
                language,
                text,
                np.array(ids, np.int32),
                seed,
                self.config.style,
                prefix,
                self._constraint(language, ids, prefix),
            )
            for language, text, ids, seed, prefix in zip(languages, texts, encoded, seeds, prefixes, strict=True)
        ]

    def _constraint(self, language: str | None, prompt: list[int], prefix: str) -> Constraint | None:
        if self.masks is None or language not in self._first_states:
            return None
        state = self.masks.after(self._first_states[language], self.tokenizer.encode(prefix, add_special_tokens=False))
        return Constraint(self.masks, state, len(prompt))

    def _prefix(self, text: str, language: str | None) -> str:
        """A free response gets the tag too, or it alone would have to earn that part of the format reward."""
        if not self.config.prefix:
            return ""
        has_tag = self.config.style == "r1" and (opens_thinking(text) or text.rstrip().endswith("</think>"))
        tag = "" if has_tag else f"{'' if self.is_chat else ' '}{STYLES[self.config.style].tag}\n"
        return tag + first_words(self.config, language)

    def _render(self, question: str, language: str | None, wording: int) -> str:
        turns = conversation(self.config, question, language, wording)
        if not self.is_chat:
            return "".join(f"{_SPEAKERS[turn['role']]}{turn['content']}\n\n" for turn in turns) + "Assistant:"
        thinking = {} if self.config.thinking is None else {"enable_thinking": self.config.thinking}
        for turn in turns:
            if turn["role"] == "assistant":
                turn["content"] = turn["content"].replace("think>", _HIDDEN_TAG)
        try:
            text = self.tokenizer.apply_chat_template(
                turns, chat_template=self.template, tokenize=False, add_generation_prompt=True, **thinking
            )
        except TemplateError as error:
            raise UserError(f"The model's chat template refuses this prompt: {error}") from None
        for turn in turns[:-1]:
            require(
                turn["content"].strip() in text,
                "The model's chat template drops or rewrites a turn of prompt.system or prompt.examples: "
                f"{turn['content']!r:.80}. Put that text in prompt.template instead.",
            )
        return text.replace(_HIDDEN_TAG, "think>")

    def _check_round_trip(self, folder: Path) -> None:
        back = self.tokenizer.decode(self.tokenizer.encode(_PROBE, add_special_tokens=False))
        require(
            back.strip() == _PROBE,
            f"The tokenizer in {folder} does not give a text back: {_PROBE!r} returns as {back!r}. Transformers "
            f"{transformers.__version__} may load it wrongly, as 5.12 to 5.19 do DeepSeek's. Upgrade Transformers.",
        )

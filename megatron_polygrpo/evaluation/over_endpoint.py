"""Runs `polygrpo eval` and `polygrpo think` on an OpenAI-compatible endpoint. It needs no torch and no tokenizer."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.chat import ChatPrompter
from megatron_polygrpo.distributed.signals import catch_stop_signals
from megatron_polygrpo.evaluation.asking import Asking, settings_for_evaluating
from megatron_polygrpo.evaluation.evaluator import Evaluator
from megatron_polygrpo.evaluation.folder import RECORD, Row, claim_output, folder_in_runs
from megatron_polygrpo.rollout.endpoint import Endpoint

CONCURRENCY = 16
# The records would no longer say what was asked.
_OWN_FIELDS = {
    "model": "eval.served_model",
    "messages": "prompt.template",
    "n": "eval.samples",
    "stream": "rollout.stall_seconds",
    "max_tokens": "eval.max_new_tokens",
    "max_completion_tokens": "eval.max_new_tokens",
    "temperature": "eval.temperature",
    "top_p": "eval.top_p",
    "top_k": "eval.top_k",
    "seed": "eval.samples",
}


class EndpointEvaluation(Asking):
    """A model that is asked through the chat completions API."""

    def __init__(self, url: str, overrides: Sequence[str] = ()) -> None:
        self.url = url.rstrip("/").removesuffix("/chat/completions")
        config = settings_for_evaluating(Config(), overrides, self.url)
        try:
            is_address = bool(urlsplit(url).hostname) and urlsplit(url).port != 0
        except ValueError:
            is_address = False
        if not is_address:
            raise UserError(f"{url} is not a URL such as http://localhost:30000/v1.")
        for name, value in config.eval.request.items():
            is_free = value is None or name not in _OWN_FIELDS
            require(is_free, f"eval.request cannot set {name}. See {_OWN_FIELDS.get(name)}.")
        config.rollout.concurrency = config.rollout.concurrency or CONCURRENCY
        self.prompter = ChatPrompter(config.prompt)
        super().__init__(config, context=sys.maxsize)

    def run(self, evaluator: Evaluator, kind: str, folder: Path | None, lens: bool = False) -> Path:
        require(not lens, "--lens needs the model's weights, and not a server.")
        limits = self.config.eval
        rollout = self.config.rollout
        at_once = rollout.concurrency or CONCURRENCY
        with closing(Endpoint(self.url, self._fields(), at_once, limits.retries, rollout.stall_seconds)) as endpoint:
            endpoint.choose_model(limits.served_model)
            name = f"{urlsplit(self.url).netloc} {endpoint.model}"
            folder = (folder or folder_in_runs(kind, name, limits)).expanduser()
            description: Row = {"kind": kind, "model": endpoint.model, "endpoint": self.url, "request": limits.request}
            identity = {"The endpoint": self.url, "Its model": endpoint.model, "eval.request": limits.request}
            with claim_output(folder, RECORD):
                requests = self._begin(evaluator, folder, description, identity)
                catch_stop_signals()
                evaluator.answer(folder, requests, endpoint)
                evaluator.finish(folder)
        return folder

    def _fields(self) -> Row:
        fields = dict(self.config.eval.request)
        if (thinking := self.config.prompt.thinking) is not None:
            fields["chat_template_kwargs"] = (fields.get("chat_template_kwargs") or {}) | {"enable_thinking": thinking}
        return fields

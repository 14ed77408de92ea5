"""Samples from an OpenAI-compatible endpoint, for evaluation. Text travels there, and not token ids."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import Any

import openai

from megatron_polygrpo.base.errors import RunError, UserError, require
from megatron_polygrpo.base.records import Completion, Prompt
from megatron_polygrpo.data.chat import ChatPrompt, Reply, read_reply
from megatron_polygrpo.distributed.waiting import wait_for_any

KEY_VARIABLE = "OPENAI_API_KEY"
# These servers fill what a request leaves out from the model's generation_config.json, and can be told not to.
_SELF_HOSTED = ("sglang", "vllm")
_PLAIN_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_FIRST_PAUSE = 0.5  # seconds, doubled for each empty reply
_LONGEST_PAUSE = 8.0
_LISTING_SECONDS = 60


class Endpoint:
    """One model behind the chat completions API. The official client waits out rate limits and server errors."""

    def __init__(self, url: str, fields: dict[str, Any], concurrency: int, retries: int, seconds: float) -> None:
        """`fields` go into every request, or with None are left out of it. `seconds` is the wait for one reply."""
        self.url = url
        self.fields = fields
        self.retries = retries
        self.model = ""
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        require(self._key.isascii() and self._key.isprintable(), f"{KEY_VARIABLE} holds a character that no key has.")
        self._client = openai.AsyncOpenAI(
            base_url=url, api_key=self._key or "none", max_retries=retries, timeout=openai.Timeout(seconds, connect=10)
        )
        self._slots = asyncio.Semaphore(concurrency)
        self._defaults: dict[str, Any] = {}
        self._limit_field = "max_tokens"  # many servers ignore its newer name, and would then have no limit
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()

    def choose_model(self, name: str | None) -> None:
        """Without a name, the only one that the endpoint lists."""
        listing = self._start(self._list_models())
        wait_for_any([listing])
        owners = listing.result()
        listed = f"It lists {', '.join(sorted(owners)[:20]) or 'none'}{', ...' if len(owners) > 20 else ''}."
        require(bool(name) or len(owners) == 1, f"Set eval.served_model to a model of {self.url}. {listed}")
        self.model = name or next(iter(owners))
        if any(owner in _SELF_HOSTED for owner in owners.values()):
            # SGLang answers to any name, so the results would carry one model's name and be another's.
            require(self.model in owners, f"{self.url} does not serve eval.served_model={self.model}. {listed}")
            self._defaults = _PLAIN_SAMPLING

    def submit(
        self,
        groups: Sequence[Sequence[Prompt]],
        temperature: float,
        max_new_tokens: int,
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> list[Future[list[Completion]]]:
        sampling = self._defaults | {"temperature": temperature}
        if top_p < 1 or self._defaults:  # some providers refuse it beside a temperature
            sampling["top_p"] = top_p
        if top_k:
            sampling["top_k"] = top_k
        return [self._start(self._answer_group(group, sampling, max_new_tokens)) for group in groups]

    def close(self) -> None:
        self._start(self._hang_up()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _hang_up(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    async def _list_models(self) -> dict[str, str | None]:
        """Each model's owner. Not every endpoint has a list, and not every key may read it."""
        try:
            try:  # a mistyped address is refused at once
                page = await self._client.with_options(max_retries=0).models.list(timeout=_LISTING_SECONDS)
            except openai.RateLimitError, openai.InternalServerError:
                page = await self._client.models.list(timeout=_LISTING_SECONDS)
            return {model.id: model.owned_by for model in page.data}
        except (openai.APIConnectionError, openai.AuthenticationError, openai.RateLimitError) as error:
            raise self._failure(error) from None
        except openai.InternalServerError as error:
            if error.status_code != 501:
                raise self._failure(error) from None
        except openai.APIError, AttributeError, TypeError:  # whatever came back, it is no list
            pass
        return {}

    async def _answer_group(self, group: Sequence[Prompt], sampling: dict[str, Any], limit: int) -> list[Completion]:
        answers = [asyncio.create_task(self._answer(prompt, sampling, limit)) for prompt in group]
        try:
            return await asyncio.gather(*answers)
        finally:
            for answer in answers:
                answer.cancel()

    async def _answer(self, prompt: Prompt, sampling: dict[str, Any], limit: int) -> Completion:
        """A fault is never graded as a wrong answer."""
        assert isinstance(prompt, ChatPrompt)
        async with self._slots:
            for attempt in range(self.retries + 1):
                if attempt:
                    await asyncio.sleep(min(_FIRST_PAUSE * 2 ** min(attempt - 1, 10), _LONGEST_PAUSE))
                reply = await self._request(prompt, sampling, limit)
                if reply and (reply.text.strip() or reply.truncated or reply.refused):
                    return reply
        if reply and reply.length:  # every time, the model itself ended its turn at once
            return reply
        raise RunError(
            f"{self.url} gave {self.retries + 1} empty replies to one question (eval.retries). "
            "The answers so far are saved, and the same command resumes."
        )

    async def _request(self, prompt: ChatPrompt, sampling: dict[str, Any], limit: int) -> Reply | None:
        limit_field = self._limit_field
        body = sampling | {limit_field: limit} | self.fields
        try:
            raw = await self._client.chat.completions.with_raw_response.create(
                model=self.model,
                messages=prompt.turns,  # type: ignore[arg-type]
                extra_body={name: value for name, value in body.items() if value is not None},
            )
        except openai.APIError as error:
            if limit_field == "max_tokens" and error.param == "max_tokens" and "max_completion_tokens" in error.message:
                self._limit_field = "max_completion_tokens"  # OpenAI's reasoning models take only this
                return await self._request(prompt, sampling, limit)
            raise self._failure(error) from None
        return read_reply(raw.content)

    def _failure(self, error: openai.APIError) -> Exception:
        said = (
            f"{error.message} {error.__cause__ or ''}" if isinstance(error, openai.APIConnectionError) else str(error)
        )
        if self._key:  # a refusal may quote it
            said = said.replace(self._key, "<key>")
        said = f"{self.url}: {' '.join(said.split()):.500}"
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return UserError(f"{said}\nSet {KEY_VARIABLE} to a key that may use this endpoint and model.")
        if isinstance(error, openai.NotFoundError):
            return UserError(f"{said}\nCheck eval.served_model, and the URL, which mostly ends in /v1.")
        if isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
            return UserError(
                f"{said}\nLower eval.max_new_tokens if the context is full, or leave out a field that the endpoint "
                'refuses, as in "eval.request={temperature: null}".'
            )
        remedy = "Check that it is running."
        if isinstance(error, openai.RateLimitError):
            remedy = "Lower rollout.concurrency, or raise eval.retries."
        elif isinstance(error, openai.APITimeoutError):
            remedy = "If it is only slow, lower rollout.concurrency or raise rollout.stall_seconds."
        return RunError(f"{said}\n{remedy} Any answers so far are saved, and the same command resumes.")

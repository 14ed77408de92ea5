"""HTTP calls to one SGLang server."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import aiohttp
import msgspec
import numpy as np

from megatron_polygrpo.base.errors import RunError, SamplerLost
from megatron_polygrpo.base.records import Completion, Prompt
from megatron_polygrpo.base.stop_strings import StopStrings
from megatron_polygrpo.base.token_masks import mask_state
from megatron_polygrpo.rollout.completions import NOTHING_YET, join

# SGLang guards these with --api-key, and the rest with --admin-api-key.
PLAIN_ROUTES = ("generate", "model_info", "server_info", "begin_weight_update", "end_weight_update", "v1/loads")
ATTEMPTS = 3
# A pickle that only names the class of rollout/sglang_masks.py, and so suits any Python.
MASKED = json.dumps({"callable": b"cpolygrpo_masks\nMasked\n.".hex()})
SEGMENT_TOKENS = 64  # half a segment is wasted at a stop string, and each segment costs a request


class Address(NamedTuple):
    """Where a server listens, and its keys, which are never printed."""

    url: str
    key: str
    admin_key: str

    def __repr__(self) -> str:
        return self.url


class ServerClient:
    """Once a call finds the server dead or hung, `lost` says why, and every later call fails."""

    def __init__(self, name: str, address: Address, session: aiohttp.ClientSession, stall_seconds: float) -> None:
        self.name, self.address, self.session, self.stall_seconds = name, address, session, stall_seconds
        self.heard = self.looked = time.monotonic()
        self.tokens_held: list[int] | None = None
        self.lost = ""
        self.prefilled = 0  # the prompt tokens that the server did not find in its cache
        self.info: dict[str, Any] = {}

    async def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """A call may wait behind others for any time, as long as the server answers some or keeps generating."""
        started = time.monotonic()
        request = asyncio.ensure_future(self._request(route, body))
        try:
            while not self.lost and not (await asyncio.wait([request], timeout=1))[0]:
                silence = time.monotonic() - max(started, self.heard)
                if silence > self.stall_seconds / 2:
                    await self._look_for_progress()
                if time.monotonic() - max(started, self.heard) > self.stall_seconds:
                    self.lost = f"answered nothing for rollout.stall_seconds={self.stall_seconds:g}"
            if not self.lost:
                self.heard = time.monotonic()
                return request.result()
        except (aiohttp.ClientError, OSError) as error:
            self.lost = f"is unreachable ({error})"
        finally:
            if not request.cancel():
                request.exception()  # else asyncio logs it as never retrieved
        raise SamplerLost(f"{self.name} {self.lost}.")

    async def _look_for_progress(self) -> None:
        """Long responses end late, but the tokens in the server's cache grow all the while."""
        if time.monotonic() - self.looked < 1:  # another waiting call has just asked
            return
        self.looked = time.monotonic()
        with suppress(TimeoutError, RunError):
            reply = await asyncio.wait_for(self._request("v1/loads", None), self.stall_seconds / 4)
            before, self.tokens_held = self.tokens_held, reply and [load["num_used_tokens"] for load in reply["loads"]]
            if before is not None and self.tokens_held != before:
                self.heard = time.monotonic()

    async def _request(self, route: str, body: dict[str, Any] | None) -> Any:
        key = self.address.key if route in PLAIN_ROUTES else self.address.admin_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        method, url = "GET" if body is None else "POST", f"{self.address.url}/{route}"
        async with self.session.request(method, url, json=body, headers=headers, allow_redirects=False) as response:
            content = await response.read()
        if response.status in (401, 403):
            raise RunError(f"{self.name} refused our key. Set POLYGRPO_SGLANG_KEY and POLYGRPO_SGLANG_ADMIN_KEY.")
        if response.status != 200:
            problem = f"answered /{route} with {response.status}: {content[:500].decode(errors='replace')}"
            if response.status < 500:
                raise RunError(f"{self.name} {problem}")
            self.lost = problem
            return None
        return msgspec.json.decode(content) if content and response.content_type == "application/json" else None

    async def generate(
        self, prompts: Sequence[Prompt], sampling: dict[str, Any], version: str, stop_strings: StopStrings
    ) -> list[Completion]:
        """The server has no tokenizer, so we look for stop strings between segments, and drop what follows one."""
        if not stop_strings.strings:
            return await self._generate(prompts, sampling, version)
        written = [NOTHING_YET] * len(prompts)
        for length in range(0, sampling["max_new_tokens"], SEGMENT_TOKENS):
            if not (live := [index for index, completion in enumerate(written) if completion.truncated]):
                break
            so_far = [replace(prompts[n], tokens=np.concatenate([prompts[n].tokens, written[n].tokens])) for n in live]
            limit = {"max_new_tokens": min(SEGMENT_TOKENS, sampling["max_new_tokens"] - length)}
            for index, segment in zip(live, await self._generate(so_far, sampling | limit, version), strict=True):
                written[index] = join(written[index], segment, stop_strings)
        return written

    async def _generate(self, prompts: Sequence[Prompt], sampling: dict[str, Any], version: str) -> list[Completion]:
        body = {"input_ids": [p.tokens.tolist() for p in prompts], "sampling_params": sampling, "return_logprob": True}
        if any(prompt.constraint for prompt in prompts):
            states = (mask_state(prompt.constraint, prompt.tokens) for prompt in prompts)
            body["sampling_params"] = [sampling | {"custom_params": {"state": state}} for state in states]
            body["custom_logit_processor"] = MASKED
        for _ in range(ATTEMPTS):
            replies = await self.call("generate", body)
            # An aborted request comes back as a success, with the tokens it had so far.
            completions = [done for reply in replies if (done := _completion(reply, sampling))]
            if len(completions) == len(prompts):
                for meta in (reply["meta_info"] for reply in replies):
                    self.check_version(meta["weight_version"], version)
                    self.prefilled += meta["prompt_tokens"] - meta["cached_tokens"]
                return completions
        self.lost = f"cut a request short {ATTEMPTS} times"
        raise SamplerLost(f"{self.name} {self.lost}.")

    async def wait_for_prefill(self, sampling: dict[str, Any]) -> None:
        """Returns once the prompts sent so far are cached: the server prefills in order, and this one is last."""
        # Sampled as they are, since one odd request gives its whole batch a slower kernel.
        await self.call("generate", {"input_ids": [[0]], "sampling_params": sampling | {"max_new_tokens": 1}})
        self.prefilled += 1

    def check_version(self, held: str, version: str) -> None:
        if held != version:
            raise SamplerLost(f"{self.name} holds the weights {held!r}, not {version!r}.")

    async def logprobs(self, tokens: np.ndarray) -> np.ndarray:
        sampling = {"max_new_tokens": 1, "temperature": 0}
        body = {"input_ids": tokens.tolist(), "sampling_params": sampling, "return_logprob": True}
        reply = await self.call("generate", body | {"logprob_start_len": 0})
        return np.array([entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]], np.float32)

    async def checksums(self) -> list[dict[str, str]]:
        ranks = (await self.call("weights_checker", {"action": "checksum"}))["ranks"]
        return [rank["checksums"] for rank in ranks]


def _completion(reply: dict[str, Any], sampling: dict[str, Any]) -> Completion | None:
    meta, tokens = reply["meta_info"], reply.get("output_ids", [])
    reason, scored = (meta.get("finish_reason") or {}).get("type"), meta.get("output_token_logprobs") or []
    is_whole = reason == "stop" or (reason == "length" and len(tokens) == sampling["max_new_tokens"])
    if not (is_whole and tokens and tokens == [entry[1] for entry in scored]):
        return None
    logprobs = np.array([entry[0] for entry in scored], np.float32)
    return Completion(np.array(tokens, np.int32), logprobs, truncated=reason == "length")

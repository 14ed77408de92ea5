"""A pool of SGLang servers as one sampler."""

import asyncio
import os
import resource
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import batched
from typing import Any

import aiohttp
import numpy as np

from megatron_polygrpo.base.errors import RunError, require
from megatron_polygrpo.base.files import is_listed
from megatron_polygrpo.base.records import Completion, Prompt
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.base.stop_strings import StopStrings
from megatron_polygrpo.config.resolve import concurrency, replicas, starts_servers
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.waiting import wait_until
from megatron_polygrpo.models.families import Family
from megatron_polygrpo.rollout.sampler import Bucket, each_limit
from megatron_polygrpo.rollout.scheduling import ExpectedLengths, Wave, share_out, start_waves
from megatron_polygrpo.rollout.server_client import Address, ServerClient
from megatron_polygrpo.rollout.supervisor import read_address
from megatron_polygrpo.rollout.transports import TRANSPORTS


class ServerPool:
    """A `Sampler` that spreads groups over the replicas."""

    def __init__(
        self,
        config: Config,
        stop_ids: Sequence[int],
        host: str,
        family: Family | None = None,
        stop_strings: StopStrings | None = None,
    ) -> None:
        """`host` is where the servers can reach this process. `family` is needed to send them weights."""
        self.config = config
        self.host = host
        self.family = family
        self.version = ""
        self.run = RunFolder(config.run.dir)
        self.stop_strings = stop_strings or StopStrings()
        self.lengths = ExpectedLengths()
        self.sampling: dict[str, Any] = {"stop_token_ids": list(stop_ids)}
        # Stated, so that no default of the server or of generation_config.json applies.
        self.sampling |= {"min_p": 0.0, "repetition_penalty": 1.0}
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two connections for each group
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, name="sglang", daemon=True).start()
        self.session = self._start(_open_session()).result()
        self.requests: list[Future] = []
        self.asleep: set[ServerClient] = set()
        self.transport = TRANSPORTS[config.rollout.transport](self)
        try:
            self.servers = [self._connect(n) for n in range(replicas(config))]
            self.version = self.call_each("model_info")[0]["weight_version"]
        except BaseException:
            self.close()
            raise

    def submit(
        self,
        groups: Sequence[Sequence[Prompt]],
        temperature: float,
        max_new_tokens: int | Sequence[int],
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> list[Future[list[Completion]]]:
        sampling = self.sampling | {"temperature": temperature, "top_p": top_p, "top_k": top_k or -1}
        if top_k == 1:  # SGLang would take it for greedy, and leave the temperature out of the log-probs
            sampling |= {"top_p": 1e-9, "top_k": 2}
        lengths = self.lengths.of(groups)
        limits = each_limit(max_new_tokens, len(groups))
        size = max(1, concurrency(self.config) // max(map(len, groups), default=1))
        self.requests = [request for request in self.requests if not request.done()]
        requests: dict[int, Future[list[Completion]]] = {}
        # A group stays on one server: its prompts share a prefix, and one generator never repeats itself.
        for server, share in zip(self.servers, share_out(lengths, len(self.servers)), strict=True):
            # The first group goes alone, to cache what all groups share.
            waves = {Wave(): members for members in [share[:1], *batched(share[1:], size, strict=False)] if members}
            for wave, members in waves.items():
                for n in members:
                    generate = partial(self._generate, server, sampling | {"max_new_tokens": limits[n]}, self.version)
                    requests[n] = self._start(wave.sample(groups[n], lengths[n], generate))
            self.requests.append(self._start(start_waves(list(waves), partial(server.wait_for_prefill, sampling))))
        self.requests += requests.values()
        return [requests[n] for n in range(len(groups))]

    async def _generate(
        self, server: ServerClient, sampling: dict[str, Any], version: str, prompts: list[Prompt]
    ) -> list[Completion]:
        completions = await server.generate(prompts, sampling, version, self.stop_strings)
        for prompt, completion in zip(prompts, completions, strict=True):
            self.lengths.observe(prompt, completion)
        return completions

    def logprobs(self, tokens: np.ndarray) -> list[np.ndarray]:
        return self.on_each(lambda server: server.logprobs(tokens)).result()

    def tensor_name(self, name: str) -> str:
        return self.family.sglang_name(name) if self.family else name

    def send(self, bucket: Bucket, version: str) -> None:
        self.transport.send(bucket, version)

    def commit(self, version: str) -> None:
        self.transport.commit(version)
        for server, info in zip(self.servers, self.call_each("model_info"), strict=True):
            server.check_version(info["weight_version"], version)
        self.version = version

    def checksums(self) -> list[list[dict[str, str]]]:
        return self.on_each(ServerClient.checksums).result()

    def sleep(self) -> None:
        self._set_asleep(True, "release_memory_occupation")

    def wake(self) -> None:
        self._set_asleep(False, "resume_memory_occupation")

    def _set_asleep(self, asleep: bool, route: str) -> None:
        async def change(server: ServerClient) -> None:
            if (server in self.asleep) != asleep:
                if asleep:
                    # A server that is told to sleep while busy dies, and it stays busy a moment after its last reply.
                    await server.call(f"flush_cache?timeout={server.stall_seconds / 2}", {})
                await server.call(route, {"tags": ["kv_cache"]})
                self.asleep ^= {server}

        self.on_each(change).result()

    def recover(self) -> None:
        wait_until(lambda: all(request.done() for request in self.requests))
        self.transport.reset()
        lost = [number for number, server in enumerate(self.servers) if server.lost]
        for number in lost:
            if starts_servers(self.config):
                self.run.sampler_order(number).touch()
        for number in lost:
            self.servers[number] = self._connect(number)

    def close(self) -> None:
        async def finish() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await self.session.close()

        self._start(finish()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.transport.close()

    def on_each[T](self, call: Callable[[ServerClient], Awaitable[T]]) -> Future[list[T]]:
        async def gather() -> list[T]:
            return await asyncio.gather(*map(call, self.servers))

        return self._start(gather())

    def call_each(self, route: str, body: dict[str, Any] | None = None) -> list[Any]:
        return self.on_each(lambda server: server.call(route, body)).result()

    def _start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def _connect(self, number: int) -> ServerClient:
        rollout = self.config.rollout
        if rollout.urls:
            key = os.environ.get("POLYGRPO_SGLANG_KEY", "")
            address = Address(rollout.urls[number].rstrip("/"), key, os.environ.get("POLYGRPO_SGLANG_ADMIN_KEY", key))
            name = f"The sampler at {address.url}"
        else:
            name = f"Sampler {number} (log: {self.run.sampler_log(number)})"
            order = self.run.sampler_order(number)
            wait_until(lambda: not is_listed(order) and read_address(self.run, number), rollout.startup_seconds)
            if is_listed(order) or (started := read_address(self.run, number)) is None:
                raise RunError(f"{name} did not start within rollout.startup_seconds={rollout.startup_seconds:g}.")
            address = started
        server = ServerClient(name, address, self.session, rollout.stall_seconds)
        server.info = self._start(server.call("server_info")).result()
        if rollout.urls:
            _check_attached(server, self.config)
        return server


async def _open_session() -> aiohttp.ClientSession:
    # A kept-alive connection that the server has just dropped would look like a dead server.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


def _check_attached(server: ServerClient, config: Config) -> None:
    for setting in ("dp_size", "pp_size"):
        require(server.info[setting] == 1, f"{server.name} has {setting} above 1. Give each replica its own URL.")
    require(not server.info["quantization"], f"{server.name} is quantised, and does not requantise new weights.")
    dtype = server.info["dtype"]
    require(
        dtype in ("auto", config.train.dtype), f"{server.name} runs in {dtype}; the learner in {config.train.dtype}."
    )

"""A sampler for a model that is not being trained."""

import asyncio
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp

from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.base.stop_strings import StopStrings
from megatron_polygrpo.config.resolve import concurrency, replicas
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.network import LOOPBACK
from megatron_polygrpo.models.convert import to_hf
from megatron_polygrpo.models.exports import is_export_of
from megatron_polygrpo.models.hf_folder import HfFolder
from megatron_polygrpo.models.locate import Model, locate_model
from megatron_polygrpo.models.pieces import Box
from megatron_polygrpo.models.weight_map import weight_map
from megatron_polygrpo.rollout.sampler import Sampler
from megatron_polygrpo.rollout.server_client import Address, ServerClient
from megatron_polygrpo.rollout.servers import ServerPool
from megatron_polygrpo.rollout.supervisor import ServerSupervisor

EMBEDDED_TOKENS = 2**16  # its cache is allocated in advance, for the longest responses allowed
ANSWER_SECONDS = 60


def describe_server(url: str) -> dict[str, Any]:
    """Its settings, and the path and version of the weights that it holds now."""

    async def ask() -> dict[str, Any]:
        async with aiohttp.ClientSession() as session:
            address = Address(url.rstrip("/"), os.environ.get("POLYGRPO_SGLANG_KEY", ""), "")
            server = ServerClient(f"The SGLang server at {url}", address, session, ANSWER_SECONDS)
            return await server.call("server_info") | await server.call("model_info")

    return asyncio.run(ask())


@contextmanager
def in_hf_form(model: Model, scratch: Path) -> Iterator[Model]:
    """Any but a plain folder is converted for as long as it is needed, unless its run has exported it."""
    export, converted = RunFolder(model.folder.parent.parent).export, scratch / ".model"
    if model.is_plain:
        yield model
    elif model.is_checkpoint and is_export_of(export, model):
        yield Model(export, model.arch)
    else:
        try:
            to_hf(model, converted, overwrite=True)
            yield locate_model(str(converted.absolute()))
        finally:
            shutil.rmtree(converted, ignore_errors=True)


@contextmanager
def open_sampler(
    config: Config, model: Model, stop_ids: Sequence[int], stop_strings: StopStrings | None = None
) -> Iterator[Sampler]:
    """`config` is settled, and `model` in Hugging Face's form. Servers keep their logs under run.dir."""
    rollout = replace(config.rollout, max_new_tokens=config.eval.max_new_tokens)
    config = replace(config, rollout=rollout)
    with ExitStack() as stack:
        if rollout.backend == "embedded":
            rollout.concurrency = rollout.concurrency or max(
                1, min(concurrency(config), EMBEDDED_TOKENS // rollout.max_new_tokens)
            )
            yield _embedded(config, model, stop_ids, stop_strings, stack)
            return
        if not rollout.urls:
            rollout.max_prompt_tokens = model.arch.max_positions
            rollout.server_args = [*rollout.server_args, "--load-format=auto"]
            _start_servers(config, model, stack)
        yield stack.enter_context(closing(ServerPool(config, stop_ids, LOOPBACK, stop_strings=stop_strings)))


def _embedded(
    config: Config, model: Model, stop_ids: Sequence[int], stop_strings: StopStrings | None, stack: ExitStack
) -> Sampler:
    from megatron_polygrpo.rollout.embedded import EmbeddedSampler

    sampler = stack.enter_context(closing(EmbeddedSampler(config, model.folder, stop_ids, stop_strings)))
    source = HfFolder(model.folder, model.arch)
    for weight in weight_map(model.arch):
        for name, shape in weight.sources.items():
            sampler.send({name: source.read(Box(name, (0,) * len(shape), shape))}, "")
    return sampler


def _start_servers(config: Config, model: Model, stack: ExitStack) -> None:
    run = RunFolder(config.run.dir)
    shutil.rmtree(run.live, ignore_errors=True)  # a killed attempt leaves its servers' addresses
    run.live.mkdir(mode=0o700)
    stack.callback(shutil.rmtree, run.live, ignore_errors=True)
    run.logs.mkdir(exist_ok=True)
    for replica in range(replicas(config)):
        stack.enter_context(closing(ServerSupervisor(config, model, replica, replica * config.rollout.tp, LOOPBACK)))

"""The three ways in which weights reach SGLang's servers."""

import base64
import logging
import secrets
import shutil
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_polygrpo.base.errors import RunError, SamplerLost
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.resolve import colocated, sglang_python
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.network import listening_store
from megatron_polygrpo.distributed.processes import in_background
from megatron_polygrpo.models.hf_folder import write_shard
from megatron_polygrpo.rollout.sampler import Bucket
from megatron_polygrpo.rollout.server_client import ServerClient
from megatron_polygrpo.rollout.sglang_install import inspect_sglang

log = logging.getLogger(__name__)


class Servers(Protocol):
    """What a transport needs of the pool."""

    config: Config
    host: str
    servers: list[ServerClient]

    def on_each[T](self, call: Callable[[ServerClient], Awaitable[T]]) -> Future[list[T]]: ...

    def call_each(self, route: str, body: dict[str, Any] | None = None) -> list[Any]: ...


class Folder:
    """Safetensors in the run's folder, which the servers must be able to read."""

    def __init__(self, pool: Servers) -> None:
        self.pool, self.files = pool, 0
        self.root = RunFolder(pool.config.run.dir).published.absolute()
        self.reset()

    def send(self, bucket: Bucket, version: str) -> None:
        assert isinstance(bucket, dict)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.files += 1
        write_shard(self.folder / f"{self.files}.safetensors", {n: t.contiguous() for n, t in bucket.items()})

    def commit(self, version: str) -> None:
        body = {"model_path": str(self.folder), "load_format": "safetensors", "weight_version": version}
        self.pool.call_each("update_weights_from_disk", body)
        self.reset()

    def reset(self) -> None:
        self.close()
        self.folder = self.root / secrets.token_hex(4)  # a network file system may cache an old folder's listing

    def close(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


class Streamed:
    """Buckets loaded as they come. `send` returns while its bucket travels, so the learner can gather the next."""

    def __init__(self, pool: Servers) -> None:
        self.pool = pool
        self.updating: set[ServerClient] = set()
        self.travelling: Future | None = None

    def arrive(self) -> None:
        travelling, self.travelling = self.travelling, None
        if travelling:
            travelling.result()

    def set_updating(self, updating: bool) -> None:
        """SGLang wants an update announced and ended."""
        self.arrive()

        async def change(server: ServerClient) -> None:
            if not server.lost and (server in self.updating) != updating:
                await server.call("begin_weight_update" if updating else "end_weight_update", {})
                self.updating ^= {server}

        self.pool.on_each(change).result()

    def commit(self, version: str) -> None:
        self.set_updating(False)

    def reset(self) -> None:
        with suppress(RunError):
            self.arrive()

    def close(self) -> None:
        pass


class Ipc(Streamed):
    """Each server rank maps its own shards from the learner rank on its GPU, and copies them as they are."""

    def send(self, bucket: Bucket, version: str) -> None:
        assert isinstance(bucket, list)
        self.set_updating(True)
        tp = self.pool.config.rollout.tp

        async def update(server: ServerClient) -> None:
            first = self.pool.servers.index(server) * tp
            body = {"serialized_named_tensors": bucket[first : first + tp], "weight_version": version}
            await server.call("update_weights_from_tensor", body | {"load_format": "direct"})

        self.travelling = self.pool.on_each(update)


def share_tensors(tensors: dict[str, Tensor]) -> str:
    """A handle for `Ipc`, which is good while the tensors live. torch frees them only once it has been opened."""
    return base64.b64encode(ForkingPickler.dumps(list(tensors.items()))).decode()


class Broadcast(Streamed):
    """A broadcast from the driver to every server rank: NCCL between GPUs, gloo on a CPU or a shared GPU."""

    group: Any = None

    def send(self, bucket: Bucket, version: str) -> None:
        assert isinstance(bucket, dict)
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket.values()])
        self.set_updating(True)
        with self._all_or_none():
            if self.group is None:
                self._join()
            body = {
                "names": list(bucket),
                "dtypes": [str(flat.dtype).removeprefix("torch.")] * len(bucket),
                "shapes": [list(tensor.shape) for tensor in bucket.values()],
                "group_name": self.name,
                "load_format": "flattened_bucket",
                "weight_version": version,
            }
            self.travelling = self.pool.on_each(lambda server: server.call("update_weights_from_distributed", body))
            # NCCL joins in its first call, and blocks there. On a thread, the servers' silence is still noticed.
            self.broadcast = in_background(partial(self.group.broadcast, flat.view(torch.uint8), 0))

    def arrive(self) -> None:
        if self.travelling:
            with self._all_or_none():
                super().arrive()
                self.broadcast.result(self.pool.config.rollout.stall_seconds).wait()

    def _join(self) -> None:
        servers, rollout = self.pool.servers, self.pool.config.rollout
        backend = broadcast_backend(self.pool.config)
        sizes = [server.info["tp_size"] for server in servers]
        self.name, size = f"polygrpo-{secrets.token_hex(8)}", 1 + sum(sizes)
        self.store = listening_store(self.pool.host)
        body = {"master_address": self.pool.host, "master_port": self.store.port, "world_size": size}
        body |= {"group_name": self.name, "backend": backend}
        offsets = {server: 1 + sum(sizes[:number]) for number, server in enumerate(servers)}
        joined = self.pool.on_each(lambda s: s.call("init_weights_update_group", body | {"rank_offset": offsets[s]}))
        store: dist.Store = self.store
        for prefix in (self.name, f"{self.name}/", "cuda/" if backend == "nccl" else "cpu/"):  # as SGLang and torch do
            store = dist.PrefixStore(prefix, store)
        if backend == "nccl":
            self.group = dist.ProcessGroupNCCL(store, 0, size, dist.ProcessGroupNCCL.Options())
        else:
            self.group = dist.ProcessGroupGloo(store, 0, size, timedelta(seconds=rollout.stall_seconds))
        joined.result()

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """When one server drops out of a broadcast, the others are stuck in it."""
        try:
            yield
        except (SamplerLost, RuntimeError, TimeoutError) as error:
            for server in self.pool.servers:
                server.lost = server.lost or "was in a broadcast that failed"
            raise SamplerLost(f"Sending the weights failed: {error}") from None

    def reset(self) -> None:
        super().reset()
        if self.group is not None:
            with suppress(RunError):  # lost servers have left it anyway
                self.pool.call_each("destroy_weights_update_group", {"group_name": self.name})
        self.close()

    def close(self) -> None:
        if self.group is not None:
            self.group.abort()
        self.group = None


def broadcast_backend(config: Config) -> str:
    """NCCL hangs between two versions of itself or of torch, so it is used only where both sides are known to fit."""
    if config.run.device == "cpu" or colocated(config):  # NCCL refuses two ranks on one GPU
        return "gloo"
    ours, theirs = inspect_sglang(sys.executable), inspect_sglang(sglang_python(config.rollout))
    if config.rollout.urls or (ours.torch, ours.nccl) != (theirs.torch, theirs.nccl):
        log.info("Weights travel by gloo. NCCL is faster, and needs servers that this run starts, on its own torch.")
        return "gloo"
    return "nccl"


TRANSPORTS: dict[str, Any] = {"folder": Folder, "ipc": Ipc, "group": Broadcast}

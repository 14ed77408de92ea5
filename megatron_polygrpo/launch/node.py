"""One node's part in a run. Its first process starts the node's other ranks and its servers, and is a rank itself."""

import json
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import TimeoutExpired
from urllib.parse import urlsplit

from megatron_polygrpo.base.attempt import note_failure
from megatron_polygrpo.base.errors import RunError, require
from megatron_polygrpo.base.files import is_listed, write_text
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.network import LOOPBACK, address_towards, listening_store, use_interface_of
from megatron_polygrpo.distributed.processes import POLYGRPO, Child
from megatron_polygrpo.distributed.waiting import wait_until
from megatron_polygrpo.planning.placement import Roles, devices_needed, roles

# After a rank dies, the time that this process gets to notice and clean up before it is ended.
GRACE_SECONDS = 10


@dataclass
class Node:
    """This machine's place in a run."""

    index: int
    count: int
    address: str
    roles: Roles
    under_torchrun: bool

    def __str__(self) -> str:
        ranks, servers = self.roles
        parts = [f"learner rank {ranks.start}"] * bool(ranks) + [f"sampler {number}" for number in servers]
        return f"the main process of node {self.index} ({', '.join(parts)})"


def find_node(config: Config, gpus: int) -> Node:
    """From torchrun's variables, or from Slurm's and POLYGRPO_NODES, the allocation's addresses. Else it is alone."""
    # Not by RANK: under enroot, NVIDIA's image sets that from Slurm's tasks.
    env, under_torchrun = os.environ, "TORCHELASTIC_RUN_ID" in os.environ
    if "POLYGRPO_WORKER" in env:  # started by `local_ranks`, whose process has seen to everything else
        return Node(0, 1, LOOPBACK, Roles(range(1), {}), under_torchrun=True)
    if under_torchrun:
        world, local = int(env["WORLD_SIZE"]), int(env.get("LOCAL_WORLD_SIZE", env["WORLD_SIZE"]))
        require(
            world == config.parallel.ranks,
            f"{world} ranks were started, but parallel.tp x parallel.pp x parallel.dp is {config.parallel.ranks}.",
        )
        index, nodes, peer = int(env["RANK"]) // local, world // local, env["MASTER_ADDR"]
    else:
        addresses = env.get("POLYGRPO_NODES", LOOPBACK).split()
        index, nodes = int(env["SLURM_NODEID"]) if len(addresses) > 1 else 0, len(addresses)
        peer = addresses[index - 1]  # a node's own name often resolves to loopback, so go by the route to another
    if nodes == 1:
        peer = (urlsplit(config.rollout.urls[0]).hostname or LOOPBACK) if config.rollout.urls else LOOPBACK
    per_node = gpus if config.run.device == "cuda" else math.ceil(devices_needed(config) / nodes)
    address = address_towards(peer)
    use_interface_of(address)
    per_node = local if under_torchrun and nodes > 1 else per_node
    return Node(index, nodes, address, roles(config, index, nodes, per_node), under_torchrun)


def _meeting_file(config: Config) -> Path:
    job = (os.environ.get(name, "0") for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"))
    # With the steps, since a self-test trains twice in one job.
    return RunFolder(config.run.dir).live / f"job-{'-'.join(job)}-{config.train.steps}.json"


@contextmanager
def hosting(config: Config, node: Node) -> Iterator[None]:
    """Opens the store where the ranks meet, as torchrun's agent would, and tells the other nodes where it is."""
    store = listening_store(node.address)
    write_text(_meeting_file(config), json.dumps({"MASTER_ADDR": node.address, "MASTER_PORT": str(store.port)}))
    try:
        yield
    finally:
        _meeting_file(config).unlink(missing_ok=True)


def wait_for_host(config: Config, present: bool) -> None:
    wait_until(lambda: is_listed(_meeting_file(config)) == present)


@contextmanager
def local_ranks(config: Config, node: Node) -> Iterator[None]:
    """Makes this process the node's first rank, and starts and watches the others."""
    ranks, run = node.roles.ranks, RunFolder(config.run.dir)
    os.environ.update(json.loads(_meeting_file(config).read_text()))
    os.environ.update(WORLD_SIZE=str(config.parallel.ranks), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(RANK=str(ranks.start), LOCAL_RANK="0")
    children: dict[Path, Child] = {}
    finished = threading.Event()

    def casualty() -> str:
        for log, child in children.items():
            if code := child.process.poll():
                return f"Learner {log.stem.replace('-', ' ')} died with status {code}. Its log is {log}."
        return ""

    def watch() -> None:
        while not finished.wait(0.5):
            if casualty() and not finished.wait(GRACE_SECONDS):  # this rank is stuck in a collective
                print(f"polygrpo: {casualty()}", file=sys.stderr, flush=True)
                note_failure(run, casualty())
                os._exit(1)

    with ExitStack() as stack:
        for local_rank, rank in enumerate(ranks[1:], 1):
            log = run.logs / f"rank-{rank}.log"
            command = [*POLYGRPO, "train", str(run.config)]
            environment = os.environ | {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "POLYGRPO_WORKER": "1"}
            with log.open("ab") as output:
                children[log] = Child(command, environment, output)
            stack.callback(children[log].kill)
        stack.callback(finished.set)
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        except RuntimeError as error:  # how torch reports that a peer has gone
            time.sleep(2)
            if casualty():
                raise RunError(casualty()) from None
            if re.search("Connection (closed|reset)|Broken pipe", str(error)):
                raise RunError(f"Learner rank {ranks.start} lost contact with a rank on another node.") from None
            raise
        for child in children.values():
            with suppress(TimeoutExpired):
                child.process.wait(GRACE_SECONDS)

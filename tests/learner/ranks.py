"""Runs cases on real Megatron ranks, and saves what they saw. One start-up serves many cases."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from megatron_polygrpo.base.records import Chunk
from megatron_polygrpo.distributed.network import LOOPBACK, listening_store
from megatron_polygrpo.distributed.ranks import join_ranks
from megatron_polygrpo.learner import runtime
from megatron_polygrpo.models.locate import locate_model
from megatron_polygrpo.models.lora import FreshAdapters, round_merged
from megatron_polygrpo.models.pieces import Box, pieces
from megatron_polygrpo.models.sources import open_weights
from megatron_polygrpo.models.weight_map import trained_weights, weight_map
from tests import forked


def run_cases(cases, folder):
    """Each case has a `config`, the `policy` and `original` folders, `samples`, `steps` and chunk `cuts`."""
    (folder / "cases.pkl").write_bytes(pickle.dumps(cases))
    world, store = next(iter(cases.values()))["config"].parallel.ranks, listening_store(LOOPBACK)
    env = os.environ | {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(store.port), "WORLD_SIZE": str(world)}
    env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables = [env | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(world)]
    on_cpu = next(iter(cases.values()))["config"].run.device == "cpu"
    if on_cpu:
        ranks = [forked.call(main, folder, variables=each) for each in variables]
    else:
        command, root = [sys.executable, "-m", "tests.learner.ranks", folder], Path(__file__).parents[2]
        ranks = [subprocess.Popen(command, env=each, cwd=root) for each in variables]
    try:
        assert [rank.join(600) or rank.exitcode if on_cpu else rank.wait(600) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()
    return torch.load(folder / "seen.pt")


def whole_gradients(state):
    trained = trained_weights(state.learner.arch, state.learner.config.train.lora_rank)
    grads = {
        name: torch.zeros(shape, device=state.learner.device) for w in trained for name, shape in w.sources.items()
    }
    owned = {piece.megatron for piece in state.optimizer_pieces(copies=False)}
    for weight, parameter in state.learner.parameters:
        for moment, master, start in state.learner.optimizer.state(parameter):
            reduced = parameter.main_grad.view(-1)[start : start + len(master)]
            for piece in pieces(weight, reduced, state.tp_rank, state.tp, start):
                if moment is None and piece.megatron in owned:
                    grads[piece.hf.name][piece.hf.slices] += piece.view
    for grad in grads.values():
        dist.all_reduce(grad)
    return {name: grad.cpu() for name, grad in grads.items()}


def whole_adapters(state):
    config, device = state.learner.config, state.learner.device
    trained = trained_weights(state.learner.arch, config.train.lora_rank)
    adapters = {name: torch.zeros(shape, device=device) for w in trained for name, shape in w.sources.items()}
    for piece in state.optimizer_pieces(copies=False, moments=False):
        adapters[piece.hf.name][piece.hf.slices] = piece.view.to(getattr(torch, config.train.dtype))
    for adapter in adapters.values():
        dist.all_reduce(adapter)
    return {name: adapter.cpu() for name, adapter in adapters.items()}


def own_parameters(whole, arch, rank, tp):
    """What SGLang's own loader would leave on a server rank, given Hugging Face's tensors."""

    def cut(name, axis=0):
        ways = min(tp, arch.kv_heads) if "k_proj" in name or "v_proj" in name else tp
        return whole[name].chunk(ways, axis)[rank * ways // tp]

    for name, tensor in whole.items():
        if "q_proj" in name:
            yield name.replace("q_proj", "qkv_proj"), torch.cat([cut(name.replace("q_p", f"{x}_p")) for x in "qkv"])
        elif "gate_proj" in name:
            yield name.replace("gate_proj", "gate_up_proj"), torch.cat([cut(name), cut(name.replace("gate", "up"))])
        elif "o_proj" in name or "down_proj" in name:
            yield name, cut(name, 1)
        elif "norm" in name or ("embed" in name and arch.model_type == "gemma3_text"):
            yield name, tensor
        elif "embed" in name or "lm_head" in name:
            yield name, torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % 64)).chunk(tp)[rank]


def exchanged_shards(state, whole):
    """For each size of server: whether this rank got its own shards exactly, their bytes, and the bytes received."""
    from megatron_polygrpo.learner.shard_exchange import ShardExchange

    arch, found = state.learner.arch, {}
    weights = weight_map(arch)
    for tp in (tp for tp in (1, 2, 4) if tp <= dist.get_world_size() and arch.heads % tp == 0):
        exchange, ours = ShardExchange(state, tp, serving_ranks=dist.get_world_size()), {}
        for bucket in (weights[:5], weights[5:]):
            ours |= exchange.bucket(bucket, exchange.crosses_ranks(bucket))
        right = dict(own_parameters(whole, arch, dist.get_rank() % tp, tp))
        equal = ours.keys() == right.keys() and all(torch.equal(ours[key].float().cpu(), right[key]) for key in right)
        found[tp] = (equal, sum(tensor.nbytes for tensor in ours.values()), exchange.received_bytes)
    return found


def share_unlike_an_export(base, adapters, published, train):
    """Of the published values, those that merging each whole matrix in fp64 would round otherwise."""
    unlike = []
    for name in (name for name in base if "_proj.weight" in name):
        down, up = (adapters[name.replace(".weight", f".lora_{part}.weight")].double() for part in "AB")
        exact = base[name].double() + train.lora_alpha / train.lora_rank * up @ down
        merged = round_merged(exact, getattr(torch, train.dtype), Box(name, (0, 0), exact.shape), exact.shape)
        unlike.append((merged != published[name]).flatten())
    return float(torch.cat(unlike).float().mean())


def run_case(config, policy, original, samples, steps, cuts, masks=None):
    from megatron_polygrpo.learner.learner import Learner
    from megatron_polygrpo.learner.state import LearnerState

    policy, original = locate_model(str(policy)), locate_model(str(original))
    learner = Learner(config, policy.arch, open_weights(original), steps, masks)
    state, update, rank = LearnerState(learner), learner.optimizer.update, config.train.lora_rank
    state.load(FreshAdapters(policy.arch, rank, 0) if rank else open_weights(policy))
    seen = {"logprobs": [], "gradients": [], "norms": [], "metrics": []}

    def watched_update(lr, denominator):
        seen["gradients"].append({name: total / denominator for name, total in whole_gradients(state).items()})
        seen["norms"].append(update(lr, denominator))
        return seen["norms"][-1]

    def weights():
        return {name: state.gather(name).to("cpu", torch.float32, copy=True) for name in state.weights}

    learner.optimizer.update, before = watched_update, weights()
    for step in range(1, steps + 1):
        seen["logprobs"].append(torch.tensor(np.concatenate(learner.logprobs(samples, learner.temperature))))
        edges = [0, *cuts, len(samples)]
        chunks = [Chunk(samples[edges[n] : edges[n + 1]], last=n == len(cuts)) for n in range(len(cuts) + 1)]
        for chunk in chunks:
            learner.accumulate(chunk)
        seen["metrics"].append(learner.update(step))
        state.sleep()
        state.wake()
    after = weights()
    seen["changes"] = {name: after[name] - before[name] for name in after}
    shards = exchanged_shards(state, after)
    # Every rank's master weights, tied and replicated copies too, must be what a sampler would be sent.
    masters = list(state.optimizer_pieces(copies=True, moments=False))
    dtype = getattr(torch, config.train.dtype)
    if rank:  # a sampler is sent no adapter, so every copy is held to the one that a checkpoint would get
        adapters = whole_adapters(state)
        seen["unlike_export"] = share_unlike_an_export(before, adapters, after, config.train)
        after = adapters
    agrees = all(torch.equal(p.view.to(dtype).float().cpu(), after[p.hf.name][p.hf.slices]) for p in masters)
    seen["ranks"] = [None] * dist.get_world_size()
    report = {
        "agrees": agrees and all(equal for equal, _, _ in shards.values()),
        "shards": shards,
        "weights": sum(p.nbytes for p in learner.model.parameters()),
        "gradients": sum(buffer.grad_data.nbytes for buffer in learner.ddp.buffers),
        "optimizer": sum(t.nbytes for _, p in learner.parameters for _, t, _ in learner.optimizer.state(p)),
    }
    dist.all_gather_object(seen["ranks"], report)
    return seen


def main(folder):
    cases = pickle.loads((folder / "cases.pkl").read_bytes())
    first = next(iter(cases.values()))["config"]
    runtime.prepare(first.run.device, first.train)
    join_ranks(first.run.device)
    seen = {name: run_case(**case) for name, case in cases.items()}
    if dist.get_rank() == 0:
        torch.save(seen, folder / "seen.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

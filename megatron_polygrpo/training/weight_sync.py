"""Gives the samplers the learner's weights, and checks that they arrived. Every rank makes the same calls.

SGLang reports success for tensors that it ignores, and one step's change hides under BF16's noise in log-probs. Its
checksums differ by version, device and sharding, so we compare changes and not values: a sampler's checksum must
change exactly where the learner's tensor did. SGLang fuses Q, K and V, and gate and up, under one checksum each, so
their parts travel in separate waves with a check after each.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import torch.distributed as dist
from torch import Tensor

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.base.records import Prompt, Sample
from megatron_polygrpo.config.resolve import replicas
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.ranks import Ranks
from megatron_polygrpo.learner.sampler_gap import check_gap, gap_limit
from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.models.checksum import checksum
from megatron_polygrpo.models.pieces import buckets
from megatron_polygrpo.planning.memory import context_tokens
from megatron_polygrpo.planning.placement import server_devices
from megatron_polygrpo.rollout.sampler import Bucket, Sampler
from megatron_polygrpo.rollout.transports import share_tensors

PROBE_TOKENS, SAMPLED_TOKENS, SAMPLED_RESPONSES = 256, 16, 4
# Model-written prose: on random tokens, rounding moves a trained model's log-probs far more than in training.
PROBE = """A baker makes 48 rolls every morning and sells three quarters of them before noon. In the afternoon she sells
half of what is left, and gives the rest to her neighbours. How many rolls does she give away in a week of six days?
Three quarters of 48 is 36, so 12 rolls remain at noon. Half of those are sold, which leaves 6 a day, or 36 a week.
Ein Zug legt in zwei Stunden 180 Kilometer zurück. Wie weit kommt er bei gleicher Geschwindigkeit in fünf Stunden?
In einer Stunde schafft er 90 Kilometer, in fünf Stunden also 450. Un jardin rectangulaire mesure 14 mètres de long
et 9 mètres de large. Son aire est de 126 mètres carrés, et il faut 46 mètres de clôture pour en faire le tour.
Si tres cuadernos cuestan 12 euros, cada uno cuesta 4, y con 30 euros se pueden comprar siete y sobran dos."""


class WeightSync:
    """Gathers the learner's tensors a bucket at a time. Only rank 0 has the `sampler`."""

    def __init__(self, state: LearnerState, sampler: Sampler, ranks: Ranks, probe: list[int]) -> None:
        """`probe` is PROBE's tokens."""
        self.state, self.ranks, self.config = state, ranks, state.learner.config
        self.probe = np.array(probe[: min(PROBE_TOKENS, context_tokens(self.config, state.learner.arch))], np.int32)
        self.sender = ranks.hosted(CheckedSender, sampler)
        itemsize = state.learner.parameters[0][1].itemsize
        waves: dict[int, dict[str, int]] = {}
        parts: Counter[str] = Counter()
        for name, fused in self.sender.expect(list(state.weights)).items():
            waves.setdefault(parts[fused], {})[name] = math.prod(state.weights[name].sources[name]) * itemsize
            parts[fused] += 1
        self.waves = [buckets(sizes, (self.config.rollout.bucket_mib or 512) << 20) for sizes in waves.values()]
        self.travelling: dict[str, Tensor] = {}  # kept alive while the next bucket is gathered

    def verify_weight_sync(self, version: str) -> None:
        """Publishes a negated model and then the real one, and checks each by its log-probs."""
        train, temperature = self.config.train, self.config.rollout.temperature
        if train.precision == "fp8":  # these log-probs are computed without it
            train = replace(train, precision="bf16")
        real = self._logprobs()
        with self.state.negated():
            negated = self._logprobs()
            self.publish("negated", check=False)
        limit = float(np.abs(real - negated).mean()) / 2  # within it, a sampler is nearer the right model
        self.sender.compare("a negated model", self.probe, negated, limit)
        self.publish(version)
        self.sender.compare("the model", self.probe, real, min(limit, 2 * gap_limit(train, 1.0)))

        # Training's own path: sampled tokens, at the run's temperature.
        samples = self.sender.sample(self.config, self.probe[: len(self.probe) // 8 + 1], len(self.probe) // 2)
        ours = np.concatenate(self.state.learner.logprobs(samples, temperature))
        theirs = np.concatenate([sample.logprobs for sample in samples])
        check_gap(float(np.abs(ours - theirs).mean()), train, temperature)

    def publish(self, version: str, check: bool = True) -> None:
        by_handle = self.config.rollout.transport == "ipc"
        for wave in self.waves:
            for names in wave:
                needed = by_handle or self.state.in_first_replica
                tensors = {name: self.state.gather(name) for name in names if needed}
                bucket = self.ranks.each(partial(self._export, tensors)) if by_handle else tensors
                self.sender.send(tensors, bucket, version)
                self.travelling = tensors
            self.sender.commit(version, check)
        self.travelling = {}

    def _export(self, tensors: dict[str, Tensor]) -> str:
        """Only where a server will open the handle: until one has, torch never frees the memory."""
        return share_tensors(tensors) if dist.get_rank() < server_devices(self.config).stop else ""

    def _logprobs(self) -> np.ndarray:
        sample = Sample(self.probe[:1], self.probe[1:], np.zeros(len(self.probe) - 1))
        return self.state.learner.logprobs([sample], temperature=1.0)[0]


class CheckedSender:
    """Rank 0's half: sends each bucket, and holds the samplers to what was sent."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.sent: dict[str, int] = {}  # our checksum of each tensor as last sent
        self.changed: set[str] = set()  # the sampler's tensors that the wave in hand must change
        self.held: list[dict[str, str]] = []  # each replica's checksums after the wave before

    def expect(self, names: list[str]) -> dict[str, str]:
        """Notes, and returns, the sampler's name for each tensor that will be sent."""
        self.names = {name: self.sampler.tensor_name(name) for name in names}
        return self.names

    def send(self, tensors: dict[str, Tensor], bucket: Bucket, version: str) -> None:
        for name, tensor in tensors.items():
            before, self.sent[name] = self.sent.get(name), checksum(tensor)
            if self.sent[name] != before:
                self.changed.add(self.names[name])
        self.sampler.send(bucket, version)

    def commit(self, version: str, check: bool) -> None:
        changed, self.changed = self.changed, set()
        self.sampler.commit(version)
        before, self.held = self.held, self.sampler.checksums()
        if not check:
            return
        for replica, (old, new) in enumerate(zip(before, self.held, strict=True)):
            for name in dict.fromkeys(self.names.values()):
                if name not in new:
                    raise RunError(f"Sampler {replica} has no tensor {name}. Is it serving another model?")
                if (old[name] != new[name]) != (name in changed):
                    what = "did not arrive" if name in changed else "changed, though not by this run"
                    raise RunError(f"Publishing {version} to sampler {replica} failed: {name} {what}.")

    def sample(self, config: Config, tokens: np.ndarray, room: int) -> list[Sample]:
        """A few short responses from every replica."""
        groups = [[Prompt(None, "", tokens, seed) for seed in range(SAMPLED_RESPONSES)]] * replicas(config)
        futures = self.sampler.submit(groups, config.rollout.temperature, min(SAMPLED_TOKENS, room))
        return [Sample(tokens, done.tokens, done.logprobs) for future in futures for done in future.result()]

    def compare(self, what: str, probe: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
        for replica, logprobs in enumerate(self.sampler.logprobs(probe)):
            error = float(np.abs(logprobs - expected).mean())
            if not error <= tolerance:
                raise RunError(
                    f"After publishing {what}, sampler {replica}'s log-probs differ from the learner's by {error:.3g} "
                    f"on average; the limit is {tolerance:.3g}. The weights are not arriving, are not finite, or the "
                    "sampler runs another model."
                )

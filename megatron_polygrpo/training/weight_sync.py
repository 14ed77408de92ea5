"""Gives the samplers the learner's weights, and shows by log-probs that they arrive. Every rank calls it."""

from dataclasses import replace

import numpy as np

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.base.records import Prompt, Sample
from megatron_polygrpo.config.resolve import colocated, gpu_bytes, replicas
from megatron_polygrpo.distributed.ranks import Ranks
from megatron_polygrpo.learner.offload import release_gpu_memory
from megatron_polygrpo.learner.sampler_gap import check_gap, gap_limit
from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.planning.memory import bucket_bytes, context_tokens
from megatron_polygrpo.rollout.sampler import Sampler
from megatron_polygrpo.training.publishing import CheckedSender, ShardPublisher, TensorPublisher

PROBE_TOKENS = 256
SAMPLED_TOKENS = 16
SAMPLED_RESPONSES = 4
# Model-written prose: on random tokens, rounding moves a trained model's log-probs far more than in training.
PROBE = """A baker makes 48 rolls every morning and sells three quarters of them before noon. In the afternoon she sells
half of what is left, and gives the rest to her neighbours. How many rolls does she give away in a week of six days?
Three quarters of 48 is 36, so 12 rolls remain at noon. Half of those are sold, which leaves 6 a day, or 36 a week.
Ein Zug legt in zwei Stunden 180 Kilometer zurück. Wie weit kommt er bei gleicher Geschwindigkeit in fünf Stunden?
In einer Stunde schafft er 90 Kilometer, in fünf Stunden also 450. Un jardin rectangulaire mesure 14 mètres de long
et 9 mètres de large. Son aire est de 126 mètres carrés, et il faut 46 mètres de clôture pour en faire le tour.
Si tres cuadernos cuestan 12 euros, cada uno cuesta 4, y con 30 euros se pueden comprar siete y sobran dos."""


class WeightSync:
    """Only rank 0 has the `sampler`."""

    def __init__(self, state: LearnerState, sampler: Sampler, ranks: Ranks, probe: list[int]) -> None:
        """`probe` is PROBE's tokens."""
        self.state = state
        self.sampler = sampler
        self.ranks = ranks
        self.config = config = state.learner.config
        arch = state.learner.arch
        self.probe = np.array(probe[: min(PROBE_TOKENS, context_tokens(config, arch))], np.int32)
        sender = ranks.make_on_rank_0(CheckedSender, sampler)
        size = ranks.on_rank_0(bucket_bytes, config, arch, gpu_bytes(config.run.device))
        self.publisher = (
            ShardPublisher(state, sender, ranks, size, config.rollout.tp, replicas(config))
            if config.rollout.transport == "ipc"
            else TensorPublisher(state, sender, ranks, size)
        )

    def publish(self, version: str, check: bool = True) -> int:
        """Returns the most bytes that any rank sent or received. On shared GPUs the buckets take the cache's room."""
        if colocated(self.config):
            self.ranks.on_rank_0(lambda: self.sampler.sleep())
        moved = self.publisher.publish(version, check)
        if colocated(self.config):
            self.ranks.each(release_gpu_memory)
            self.ranks.on_rank_0(lambda: self.sampler.wake())
        return moved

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
        self.ranks.on_rank_0(self._compare, "a negated model", negated, limit)
        self.publish(version)
        self.ranks.on_rank_0(self._compare, "the model", real, min(limit, 2 * gap_limit(train, 1.0)))

        # Training's own path: sampled tokens, at the run's temperature.
        samples = self.ranks.on_rank_0(self._sample)
        ours = np.concatenate(self.state.learner.logprobs(samples, temperature))
        theirs = np.concatenate([sample.logprobs for sample in samples])
        check_gap(float(np.abs(ours - theirs).mean()), train, temperature)

    def _logprobs(self) -> np.ndarray:
        sample = Sample(self.probe[:1], self.probe[1:], np.zeros(len(self.probe) - 1))
        return self.state.learner.logprobs([sample], temperature=1.0)[0]

    def _sample(self) -> list[Sample]:
        """A few short responses from every replica."""
        tokens = self.probe[: len(self.probe) // 8 + 1]
        groups = [[Prompt(None, "", tokens, seed) for seed in range(SAMPLED_RESPONSES)]] * replicas(self.config)
        length = min(SAMPLED_TOKENS, len(self.probe) // 2)
        futures = self.sampler.submit(groups, self.config.rollout.temperature, length)
        return [Sample(tokens, done.tokens, done.logprobs) for future in futures for done in future.result()]

    def _compare(self, what: str, expected: np.ndarray, tolerance: float) -> None:
        for replica, logprobs in enumerate(self.sampler.logprobs(self.probe)):
            error = float(np.abs(logprobs - expected).mean())
            if not error <= tolerance:
                raise RunError(
                    f"After publishing {what}, sampler {replica}'s log-probs differ from the learner's by {error:.3g} "
                    f"on average; the limit is {tolerance:.3g}. The weights are not arriving, are not finite, or the "
                    "sampler runs another model."
                )

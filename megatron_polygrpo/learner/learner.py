"""One step of learning. Every rank makes the same calls with the same samples."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from megatron_polygrpo.algorithm.loss import denominator, logprob_grad, policy_loss, sequence_log_ratio
from megatron_polygrpo.algorithm.schedule import learning_rate
from megatron_polygrpo.base.records import Chunk, Sample
from megatron_polygrpo.base.token_masks import TokenMasks
from megatron_polygrpo.config.settings import Config, MethodConfig
from megatron_polygrpo.distributed.ranks import COLLECTIVE_TIMEOUT
from megatron_polygrpo.learner.fp8 import forget_quantised_weights, fp8_off
from megatron_polygrpo.learner.head import Head, stand_in_loss
from megatron_polygrpo.learner.lora import adapters_off
from megatron_polygrpo.learner.model import build_model, load_weights, mapped_parameters
from megatron_polygrpo.learner.optimizer import Optimizer
from megatron_polygrpo.learner.packing import MicroBatch
from megatron_polygrpo.learner.passes import micro_batches, run_schedule
from megatron_polygrpo.learner.sampler_gap import check_gap
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.pieces import WeightSource

MEANS = ("loss", "kl", "clipped", "sampler_gap", "entropy")


class Batches(NamedTuple):
    """This rank's micro-batches of some samples."""

    trained: list[MicroBatch]
    watched: list[MicroBatch]  # they have no gradient, and only feed the metrics


class Learner:
    """This rank's share of the policy, the reference model and the optimizer."""

    def __init__(
        self,
        config: Config,
        arch: Architecture,
        original: WeightSource,
        steps: int = 1,
        masks: TokenMasks | None = None,
    ) -> None:
        """`original` fills what is frozen. What is trained is left for `LearnerState.load`. `steps` are the run's."""
        self.config = config
        self.arch = arch
        self.steps = steps
        self.temperature = 1.0 if config.method.is_supervised else config.rollout.temperature
        self.device = torch.device(config.run.device)
        if not parallel_state.model_parallel_is_initialized():
            minutes = COLLECTIVE_TIMEOUT // timedelta(minutes=1)
            parallel_state.initialize_model_parallel(
                config.parallel.tp, config.parallel.pp, distributed_timeout_minutes=minutes
            )
        if self.device.type == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(config.run.seed)
        self.head = Head(arch.vocab, parallel_state.get_tensor_model_parallel_group(), self.device, masks)

        self.model = build_model(config, arch)
        self.parameters = list(mapped_parameters(self.model, config, arch))
        load_weights([pair for pair in self.parameters if not pair[1].requires_grad], original)
        self.reference = None  # under LoRA, the model with its adapters off is the reference
        if config.method.beta and not config.train.lora_rank:
            self.reference = build_model(config, arch).requires_grad_(False)
            load_weights(mapped_parameters(self.reference, config, arch), original)

        sharing = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=config.parallel.dp > 1
        )
        self.ddp = DistributedDataParallel(self.model.config, sharing, self.model)
        self.optimizer = Optimizer(self.ddp, config.train)
        self.sums = torch.zeros(len(MEANS), dtype=torch.float64, device=self.device)
        self.held_bytes = 0  # on the GPU, after the last update
        self.gap = self.sums.new_zeros(2)  # the sampler gap's sum over tokens, and their number
        self.samples: list[Sample] = []  # of the step in hand

    def accumulate(self, chunk: Chunk) -> None:
        """Adds a chunk's gradient to the step's. With several updates a step, the work waits for `update`."""
        if not self.samples:  # not sooner: a learner that shares its GPU has no buffer while it waits
            self.ddp.zero_grad_buffer()
            self.sums.zero_()
            self.gap.zero_()
        self.samples += chunk.samples
        self.on_policy = chunk.on_policy
        if self.config.train.updates_per_step == 1:
            self._forward_backward(self._prepare(chunk.samples, stale=False), last=chunk.last)

    def update(self, step: int) -> dict[str, float]:
        """Changes the weights, and returns the step's metrics."""
        updates, samples = self.config.train.updates_per_step, self.samples
        self.samples = []
        if updates == 1:
            norms = [self._apply(samples, step)]
        else:
            shares = [[sample for sample in samples if sample.group % updates == n] for n in range(updates)]
            prepared = [self._prepare(share, stale=n > 0) for n, share in enumerate(shares)]
            norms = []
            for share, batches in zip(shares, prepared, strict=True):
                self.ddp.zero_grad_buffer()
                self._forward_backward(batches, last=True)
                norms.append(self._apply(share, step))
        return self._metrics(samples, norms, step)

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> list[np.ndarray]:
        """Of each sample's response under the current weights, on every rank.

        FP8 is off, since these check the samplers, and its noise would hide a wrong model.
        """
        ends = np.cumsum([len(sample.response) for sample in samples])
        flat = torch.zeros(int(ends[-1]), device=self.device)
        each = flat.tensor_split(ends[:-1].tolist())

        def finish(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> None:
            scores = self.head(hidden, weight, batch.targets, temperature, states=batch.mask_states)
            for number, index in enumerate(batch.members):
                each[index].copy_(scores.logprobs[batch.member == number])

        with fp8_off(self.model):
            run_schedule(self.model, micro_batches(samples, self.config, self.device), finish, backward=False)
        return np.split(self._sum_over_ranks(flat).cpu().numpy(), ends[:-1])

    def _apply(self, samples: Sequence[Sample], step: int) -> float:
        forget_quantised_weights(self.model)
        total, tokens = self._sum_over_ranks(self.gap).tolist()
        if tokens and self.on_policy:
            check_gap(total / tokens, self.config.train, self.config.rollout.temperature)
        return self.optimizer.update(
            learning_rate(self.config.train, step, self.steps), denominator(self.config, samples)
        )

    def _prepare(self, samples: Sequence[Sample], stale: bool) -> Batches:
        """Packs the samples, and scores some by the reference. `stale`: the weights will change before their turn."""
        with_kl, without_kl, watched = split_by_work(self.config.method, samples)

        def packed(chosen: list[Sample]) -> list[MicroBatch]:
            return micro_batches(chosen, self.config, self.device) if chosen else []

        # Packed apart, so that both models see the same micro-batches: in FP8 only that makes the first KL 0.
        scored = packed(with_kl)
        if scored:
            with adapters_off(self.model):
                self._score(self.reference or self.model, scored, "reference_logprobs")
            if self.reference is not None:
                forget_quantised_weights(self.reference)  # the backward pass needs the room
        trained = scored + packed(without_kl) or micro_batches([], self.config, self.device)
        batches = Batches(trained, packed(watched))
        if stale and not self.config.method.is_supervised:
            self._score(self.model, batches.trained + batches.watched, "old_logprobs")
        return batches

    def _score(self, model: torch.nn.Module, batches: list[MicroBatch], into: str) -> None:
        def keep(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> None:
            output = self.head(hidden, weight, batch.targets, self.temperature, states=batch.mask_states)
            setattr(batch.loss_inputs, into, output.logprobs)

        run_schedule(model, batches, keep, backward=False)

    def _forward_backward(self, batches: Batches, last: bool) -> None:
        if batches.watched:
            run_schedule(self.model, batches.watched, self._loss, backward=False)
        with self._reducing(last):
            run_schedule(self.ddp, batches.trained, self._loss, backward=True)

    @contextmanager
    def _reducing(self, last: bool) -> Iterator[None]:
        """Every call of Megatron's schedule would reduce the gradients. Only an update's last may."""
        settings = self.ddp.config
        settings.no_sync_func = self.ddp.no_sync if last else None
        settings.finalize_model_grads_func = finalize_model_grads if last else None
        if last:
            yield
        else:
            with self.ddp.no_sync():
                yield

    def _loss(self, batch: MicroBatch, hidden: Tensor, weight: Tensor) -> Tensor | None:
        method, temperature, inputs = self.config.method, self.temperature, batch.loss_inputs
        old = inputs.old_logprobs
        if method.objective == "gspo" and old is not None:
            current = self.head(hidden, weight, batch.targets, temperature, states=batch.mask_states).logprobs
            inputs.sequence_log_ratio = sequence_log_ratio(current, old, batch.member, len(batch.members))
        grad = partial(logprob_grad, method, inputs) if torch.is_grad_enabled() else None
        output = self.head(hidden, weight, batch.targets, temperature, grad, batch.mask_states)
        terms = policy_loss(method, output.logprobs, inputs)
        gap = ((output.logprobs if old is None else old) - inputs.sampler_logprobs).abs()
        weighted = torch.stack([*terms]) * batch.sample_weight * batch.response_share
        others = [gap * batch.sample_weight * batch.fresh_share, output.entropy.clamp(min=0) * batch.response_share]
        self.sums += torch.cat([weighted, torch.stack(others)]).sum(1)
        is_fresh = batch.fresh_share > 0
        self.gap += torch.stack([(gap * is_fresh).sum(), is_fresh.sum()])
        return None if output.hidden_grad is None else stand_in_loss(hidden, weight, output.hidden_grad)

    def _metrics(self, samples: Sequence[Sample], norms: list[float], step: int) -> dict[str, float]:
        sums = dict(zip(MEANS, self._sum_over_ranks(self.sums).tolist(), strict=True))
        means = {name: total / len(samples) for name, total in sums.items()}
        with_fresh_tokens = sum(sample.stale < len(sample.response) for sample in samples)
        means["sampler_gap"] = sums["sampler_gap"] / with_fresh_tokens
        # For a response that was thinned out, the sampler's surprise is an unbiased estimate that costs nothing.
        surprise = -sum(float(sample.logprobs.mean()) for sample in samples if not sample.weight)
        means["entropy"] = (sums["entropy"] + surprise) / len(samples)
        if not self.config.method.beta:
            del means["kl"]
        if self.config.method.is_supervised:
            del means["sampler_gap"], means["clipped"]
        if self.device.type == "cuda":
            # Each rank's own growth: in a maximum of what they hold, a fuller rank would hide another's leak.
            before, self.held_bytes = self.held_bytes, torch.cuda.memory_allocated()
            used = self.sums.new_tensor([torch.cuda.max_memory_allocated(), self.held_bytes - before])
            dist.all_reduce(used, dist.ReduceOp.MAX)
            means["gpu_peak_gib"], means["gpu_growth_gib"] = (used / 2**30).tolist()
        return means | {
            "grad_norm": fmean(norms),
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "lr": learning_rate(self.config.train, step, self.steps),
            "tokens/trained": sum(len(sample) for sample in samples if sample.weight),
        }

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        total = values.clone() if self.head.group.rank() == 0 else torch.zeros_like(values)
        dist.all_reduce(total)
        return total


def split_by_work(method: MethodConfig, samples: Sequence[Sample]) -> tuple[list[Sample], ...]:
    """Those with a KL term; those with only a policy gradient; and those that only feed the metrics."""
    with_kl: list[Sample] = []
    without_kl: list[Sample] = []
    watched: list[Sample] = []
    for sample in samples:
        if not sample.weight:
            continue
        if method.beta and sample.kl_scale:
            with_kl.append(sample)
        else:
            (without_kl if sample.advantage else watched).append(sample)
    return with_kl, without_kl, watched

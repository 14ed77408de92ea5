"""The clipped objective, token by token. The learner sums it, and divides by `denominator` once, at the update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_polygrpo.base.records import Sample
from megatron_polygrpo.config.settings import Config, MethodConfig

# exp() of more than this is no estimate of anything, and soon overflows.
MAX_LOG_RATIO = 20.0


@dataclass
class LossInputs:
    """What the loss needs beside the policy's log-probs. Each tensor has the shape [response tokens]."""

    advantages: Tensor
    weights: Tensor  # of each token in the sum; see `token_weight`
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None  # before the step's first update; None while the policy is still that one
    reference_logprobs: Tensor | None = None  # the starting model's; None where there is no KL term
    sequence_log_ratio: Tensor | None = None  # for GSPO
    kl_scale: Tensor | None = None  # where the KL term is taken on a share of the groups

    def __getitem__(self, tokens: slice) -> LossInputs:
        parts: list[Any] = [None if values is None else values[tokens] for values in vars(self).values()]
        return LossInputs(*parts)


class LossOutputs(NamedTuple):
    """Each has the shape [response tokens], and is not yet weighted."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor


def token_weight(method: MethodConfig, sample: Sample) -> float:
    return sample.weight / len(sample.response) if method.aggregation == "response" else sample.weight


def denominator(config: Config, samples: Sequence[Sample]) -> float:
    """Of the sum over one update's samples, the thinned ones included.

    It counts the responses that an update usually has. Where groups are carried over their number varies, and a
    question must weigh the same in whichever step it is learned.
    """
    responses = config.responses_per_step // config.train.updates_per_step
    if config.method.aggregation == "token":
        tokens = sum(len(sample.response) for sample in samples if not sample.masked)
        return max(1, tokens) * responses / len(samples)
    return responses * (config.rollout.max_new_tokens if config.method.aggregation == "constant" else 1)


def sequence_log_ratio(logprobs: Tensor, old: Tensor, response: Tensor, responses: int) -> Tensor:
    """GSPO's ratio: the mean log-ratio of each response, given to each of its tokens."""
    means = logprobs.new_zeros(responses).scatter_reduce(0, response, logprobs - old, "mean", include_self=False)
    return means[response]


def policy_loss(method: MethodConfig, logprobs: Tensor, inputs: LossInputs) -> LossOutputs:
    """The gradient of each token's loss flows through its own log-prob alone, so any run of tokens may be given."""
    if method.is_supervised:
        loss = -logprobs
        clipped = torch.zeros_like(logprobs, dtype=torch.bool)
    else:
        loss, clipped = _clipped_loss(method, logprobs, inputs)
    kl = torch.zeros_like(logprobs)
    if inputs.reference_logprobs is not None:
        drift = (inputs.reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
        kl = (drift.expm1() - drift) * (1 if inputs.kl_scale is None else inputs.kl_scale)
    return LossOutputs(loss + method.beta * kl, kl.detach(), clipped)


def _clipped_loss(method: MethodConfig, logprobs: Tensor, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """With whether each token was clipped."""
    current = logprobs.detach()
    old = current if inputs.old_logprobs is None else inputs.old_logprobs
    log_ratio = current - old if inputs.sequence_log_ratio is None else inputs.sequence_log_ratio
    # The value is the ratio's, and the gradient this token's. Averaged over a response that is GSPO's gradient too.
    ratio = (log_ratio.clamp(max=MAX_LOG_RATIO) + (logprobs - current)).exp()
    bounded = ratio.clamp(1 - method.clip, 1 + (method.clip_high or method.clip))
    if method.objective == "cispo":  # the bound limits a token's weight, and never takes its gradient away
        clipped = bounded != ratio
        surrogate = bounded.detach() * inputs.advantages * (1 + (logprobs - current))
    else:
        clipped = bounded * inputs.advantages < ratio * inputs.advantages
        surrogate = torch.where(clipped, bounded, ratio) * inputs.advantages
    importance = (old - inputs.sampler_logprobs).exp().clamp(max=method.importance_cap)
    return -importance * surrogate, clipped


def logprob_grad(method: MethodConfig, inputs: LossInputs, logprobs: Tensor, tokens: slice) -> Tensor:
    """The derivative of the weighted sum by the log-probs of a run of tokens."""
    with torch.enable_grad():
        logprobs, inputs = logprobs.detach().requires_grad_(), inputs[tokens]
        return torch.autograd.grad(policy_loss(method, logprobs, inputs).loss, logprobs, inputs.weights)[0]

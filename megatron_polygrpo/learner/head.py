"""Log-probs and entropy from hidden states, a chunk of tokens at a time and with the vocabulary split over ranks.

No whole tokens-by-vocabulary matrix exists. The gradient is taken while a chunk's logits are at hand, so nothing is
stored for the backward pass and nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_polygrpo.base.token_masks import TokenMasks
from megatron_polygrpo.learner.limits import HEAD_CHUNK_TOKENS

# Given a chunk's log-probs and its place among the tokens, the loss's derivative by each.
LogprobGrad = Callable[[Tensor, slice], Tensor]


class HeadOutput(NamedTuple):
    """What the head finds for each response token."""

    logprobs: Tensor  # [tokens], of the targets
    entropy: Tensor  # [tokens]
    hidden_grad: Tensor | None  # [tokens, hidden], this rank's part of the sum over the vocabulary


class Head:
    """The output layer and the softmax, with their backward pass."""

    def __init__(
        self, vocab: int, group: dist.ProcessGroup, device: torch.device, masks: TokenMasks | None = None
    ) -> None:
        self.masks = masks
        self.vocab = vocab
        self.group = group
        self.chunk = HEAD_CHUNK_TOKENS[device.type]
        on_gpu = device.type == "cuda"
        self.moments = _compiled_for_any_tokens(_moments) if on_gpu else _moments
        self.logit_grad = _compiled_for_any_tokens(_logit_grad) if on_gpu else _logit_grad

    @torch.no_grad()
    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        logprob_grad: LogprobGrad | None = None,
        states: Sequence[int] = (),
    ) -> HeadOutput:
        """`hidden` is [tokens, hidden] and `weight` [vocabulary / TP, hidden]. With `logprob_grad`,
        the weight's gradient is added to its `main_grad`. `states` name each token's mask."""
        first = self.group.rank() * len(weight)
        rows = weight[: self.vocab - first]  # without the padding
        columns = targets - first
        mine = (columns >= 0) & (columns < len(rows))
        columns = columns.clamp(0, len(rows) - 1)[:, None]
        logprobs, entropy = torch.empty(2, len(hidden), device=hidden.device)
        hidden_grad = torch.empty_like(hidden) if logprob_grad else None
        # A tensor, since torch.compile may bake a float into its graph, and into its cache on disk.
        divisor = torch.full((1,), temperature, device=hidden.device)

        for start in range(0, len(hidden), self.chunk):
            at = slice(start, start + self.chunk)
            logits = hidden[at] @ rows.T
            if self.masks:  # a masked logit has no probability, and so gets no gradient
                self.masks.apply(logits, states[at], first)
            chosen = torch.where(mine[at], logits.gather(1, columns[at])[:, 0].float() / temperature, 0)
            peak, mass, moment, chosen = self._from_all_ranks(torch.stack([*self.moments(logits, divisor), chosen]))
            normaliser = (peak + mass.log()).logsumexp(0)
            logprobs[at] = chosen.sum(0) - normaliser
            entropy[at] = -((peak - normaliser).exp() * (moment + mass * (peak - normaliser))).sum(0)
            if logprob_grad and hidden_grad is not None:
                scale = logprob_grad(logprobs[at], at) / temperature
                grad = self.logit_grad(logits, divisor, normaliser, scale)
                # 1 - p is taken in fp32: in BF16 a confident token's gradient would be all rounding.
                on_target = (-scale * logprobs[at].expm1()).to(grad.dtype)[:, None]
                grad.scatter_(1, columns[at], torch.where(mine[at, None], on_target, grad.gather(1, columns[at])))
                hidden_grad[at] = grad @ rows
                if hasattr(weight, "main_grad"):  # under LoRA it is frozen
                    _add_product(weight.main_grad[: len(rows)], grad.T, hidden[at])
                del grad
            del logits
        return HeadOutput(logprobs, entropy, hidden_grad)

    def _from_all_ranks(self, values: Tensor) -> Tensor:
        gathered = [values]
        if self.group.size() > 1:
            gathered = [torch.empty_like(values) for _ in range(self.group.size())]
            dist.all_gather(gathered, values, group=self.group)
        return torch.stack(gathered, dim=1)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, hidden_grad: Tensor) -> Tensor:
        context.weight = weight
        context.save_for_backward(hidden_grad)
        return hidden.new_zeros(())

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None]:
        weight, nothing = context.weight, None
        if weight.requires_grad:  # Megatron must see a gradient arrive, and this one has no memory
            weight.grad_added_to_main_grad = True
            nothing = torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
        return context.saved_tensors[0] * scale, nothing, None


def stand_in_loss(hidden: Tensor, weight: Tensor, hidden_grad: Tensor) -> Tensor:
    """A scalar whose backward pass hands on the gradient that the head has already taken."""
    return _StandIn.apply(hidden, weight, hidden_grad)


def _compiled_for_any_tokens(function: Callable[..., Any]) -> Callable[..., Any]:
    """The vocabulary stays a constant, which gives vector loads and fewer kernels."""
    compiled = torch.compile(function)

    def call(logits: Tensor, temperature: Tensor, *per_token: Tensor) -> Any:
        torch._dynamo.mark_static(logits, 1)
        for tensor in (logits, *per_token):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(logits, temperature, *per_token)

    return call


def _moments(logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its highest scaled logit; and, with that taken off, the sums of exp(x) and of x exp(x)."""
    peak = logits.amax(1) / temperature
    shifted = (logits / temperature).sub_(peak[:, None])
    weights = shifted.exp()
    return peak, weights.sum(1), shifted.mul_(weights).sum(1)


def _logit_grad(logits: Tensor, temperature: Tensor, normaliser: Tensor, scale: Tensor) -> Tensor:
    """[tokens, vocabulary], right everywhere but at each token's target."""
    return (logits / temperature).sub_(normaliser[:, None]).exp_().mul_(-scale[:, None]).to(logits.dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # a CPU has no mixed product, and whole it would need two more copies of the weight
        for part, rows in zip(total.split(4096), left.split(4096), strict=True):
            part.add_(rows @ right)

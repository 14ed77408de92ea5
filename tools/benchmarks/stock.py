"""What slime does, at its best: the same Megatron model and optimizer, packed, with full logits for every sample.

It must be given samples that share no prefix.

It is spared the entropy, the metrics and the pipeline schedule, which ours pays for.
"""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy
from torch import Tensor

from megatron_polygrpo.algorithm.loss import policy_loss
from megatron_polygrpo.base.records import Sample
from megatron_polygrpo.learner.learner import Learner
from megatron_polygrpo.learner.packing import MicroBatch
from megatron_polygrpo.learner.passes import micro_batches, packed_parameters


def response_logprobs(logits: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    return -fused_vocab_parallel_cross_entropy(logits.index_select(0, positions)[:, None], targets[:, None], group)[
        :, 0
    ]


def stock_step(learner: Learner, samples: list[Sample]) -> float:
    def logprobs(model: Any, batch: MicroBatch) -> Tensor:
        logits = model(batch.tokens[None], None, None, packed_seq_params=packed_parameters(batch))[0]
        return response_logprobs(logits, batch.positions, batch.targets)

    # Its output layer returns a gradient, which Megatron adds to a tied embedding's only with this mark.
    learner.model.embedding.word_embeddings.weight.zero_out_wgrad = learner.arch.tied
    batches = micro_batches(samples, learner.config, learner.device)
    with torch.no_grad():
        for batch in batches if learner.reference is not None else ():
            batch.loss_inputs.reference_logprobs = logprobs(learner.reference, batch)
    learner.ddp.zero_grad_buffer()
    for batch in batches:
        new = logprobs(learner.ddp, batch)
        terms = policy_loss(learner.config.method, new, batch.loss_inputs)
        (terms.loss * batch.loss_inputs.weights).sum().backward()
    learner.model.embedding.word_embeddings.weight.zero_out_wgrad = False
    finalize_model_grads([learner.ddp])
    return learner.optimizer.update(learner.config.train.lr, len(samples))

"""What training and evaluation need of a sampler."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from torch import Tensor

from megatron_polygrpo.base.records import Completion, Prompt

# Hugging Face tensors by name; or, for the `ipc` transport, each learner rank's handle on its server's shards.
Bucket = dict[str, Tensor] | list[str]


class Sampler(Protocol):
    """Any method may raise SamplerLost, and so may a future. Lists of results have one entry for each replica."""

    def submit(
        self,
        groups: Sequence[Sequence[Prompt]],
        temperature: float,
        max_new_tokens: int | Sequence[int],
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> list[Future[list[Completion]]]:
        """Samples under the weights last committed. At temperature 0 it is greedy. Each group may have its own limit.

        The log-probs are those before `top_p` and `top_k` cut the distribution, so these two are not for training.
        """

    def logprobs(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Of every token but the first, at temperature 1."""

    def tensor_name(self, name: str) -> str:
        """The sampler's own name for the tensor that a Hugging Face tensor becomes, or becomes part of."""

    def send(self, bucket: Bucket, version: str) -> None:
        """The bucket must stay as it is until the next `send` or `commit` has returned."""

    def commit(self, version: str) -> None:
        """Puts what was sent to use, and forgets everything computed with older weights."""

    def checksums(self) -> list[list[dict[str, str]]]:
        """For each of a replica's ranks, by `tensor_name`. They can be compared only with that rank's earlier ones."""

    def sleep(self) -> None:
        """Gives up the memory for sampling, and keeps the weights."""

    def wake(self) -> None: ...

    def recover(self) -> None:
        """Lets the work in hand end, and replaces lost replicas. They need weights afterwards."""

    def close(self) -> None: ...


def each_limit(max_new_tokens: int | Sequence[int], groups: int) -> Sequence[int]:
    return [max_new_tokens] * groups if isinstance(max_new_tokens, int) else max_new_tokens

"""A sampler on Transformers inside the driver's process, for machines without SGLang. It is reproducible."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.base.prefix_tree import PrefixTree
from megatron_polygrpo.base.records import Completion, Prompt
from megatron_polygrpo.base.stop_strings import StopStrings
from megatron_polygrpo.base.token_masks import mask_state
from megatron_polygrpo.config.resolve import concurrency
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.checksum import checksum
from megatron_polygrpo.rollout.drawing import draw_tokens
from megatron_polygrpo.rollout.kv_cache import DecodingCache, Prefill
from megatron_polygrpo.rollout.packed_linear import pack_large_projections
from megatron_polygrpo.rollout.sampler import Bucket, each_limit

PREFILL_TOKENS = 1024  # in one pass: enough to make up for reading the weights


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, **kwargs: Any) -> tuple[Tensor, None]:
    scale, window = kwargs["scaling"], kwargs.get("sliding_window")
    return kwargs["attention"].attend(module.layer_idx, query, key, value, scale, window), None


AttentionInterface.register("polygrpo", _attend)


class EmbeddedSampler:
    """A `Sampler` that decodes in batches on one worker thread."""

    def __init__(
        self, config: Config, folder: Path, stop_ids: Sequence[int], stop_strings: StopStrings | None = None
    ) -> None:
        self.concurrency = concurrency(config)
        self.stop_ids = set(stop_ids)
        self.stop_strings = stop_strings or StopStrings()
        self.device = torch.device(config.run.device)
        if self.device.type == "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device())
        arch = read_architecture(folder)
        self.window = min((attention.window for attention in arch.attention if attention.window), default=math.inf)
        with self.device, no_init_weights():
            self.model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**arch.config), dtype=config.train.dtype, attn_implementation="polygrpo"
            )
        self.model.eval().requires_grad_(False).tie_weights()
        pack_large_projections(self.model)
        self.worker = ThreadPoolExecutor(1, "sampler")
        self.closed = threading.Event()

    def submit(
        self,
        groups: Sequence[Sequence[Prompt]],
        temperature: float,
        max_new_tokens: int | Sequence[int],
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> list[Future[list[Completion]]]:
        futures: list[Future[list[Completion]]] = [Future() for _ in groups]
        size = max(1, self.concurrency // max(map(len, groups), default=1))
        limits = each_limit(max_new_tokens, len(groups))
        draw = partial(draw_tokens, temperature=temperature, top_p=top_p, top_k=top_k)

        def sample(batch: slice) -> None:
            try:
                completions = iter(self._generate(groups[batch], draw, limits[batch]))
            except Exception as error:
                for future in futures[batch]:
                    future.set_exception(error)
            else:
                for future, group in zip(futures[batch], groups[batch], strict=True):
                    future.set_result([next(completions) for _ in group])

        for start in range(0, len(groups), size):
            self.worker.submit(sample, slice(start, start + size))
        return futures

    @torch.inference_mode()
    def _generate(
        self, groups: Sequence[Sequence[Prompt]], draw: Callable[..., tuple[Tensor, Tensor]], limits: Sequence[int]
    ) -> list[Completion]:
        prompts = [prompt for group in groups for prompt in group]
        most = [limit for group, limit in zip(groups, limits, strict=True) for _ in group]
        tree = PrefixTree([prompt.tokens for prompt in prompts])
        held, hidden = self._prefill(tree)
        hidden, places = hidden[[int(places[-1]) for places in tree.places]], iter(tree.places)
        cache = DecodingCache(held, [[next(places) for _ in group] for group in groups], max(most) - 1, self.window)
        del held
        # One number a token from each response's own generator, so a response does not depend on its neighbours.
        generators = [np.random.default_rng(prompt.seed) for prompt in prompts]
        tokens: list[list[int]] = [[] for _ in prompts]
        logprobs: list[list[float]] = [[] for _ in prompts]
        masks = next((prompt.constraint.masks for prompt in prompts if prompt.constraint), None)
        states = [mask_state(prompt.constraint, prompt.tokens) for prompt in prompts]
        live = list(range(len(prompts)))  # the prompt in each row of the cache
        for length in range(1, max(most) + 1):
            logits = self.model.lm_head(hidden).float()
            if masks:
                masks.apply(logits, [states[index] for index in live])
            drawn, scores = draw(logits, [generators[index].random() for index in live])
            for index, token, logprob in zip(live, drawn.tolist(), scores.tolist(), strict=True):
                tokens[index].append(token)
                logprobs[index].append(logprob)
                if masks:
                    states[index] = masks.after(states[index], [token])
            rows = list(range(len(live)))
            for row in reversed(range(len(live))):
                if length == most[live[row]] or self._has_ended(tokens[live[row]]):
                    rows[row] = rows[-1]
                    rows.pop()
            if not rows:
                break
            if len(rows) < len(live):
                cache.keep(rows)
                live = [live[row] for row in rows]
            positions = [[len(prompts[index].tokens) + length - 1] for index in live]
            hidden = self._forward([tokens[index][-1:] for index in live], positions, cache)[:, 0]
        return [
            Completion(np.array(ids, np.int32), np.array(scored, np.float32), truncated=not self._has_ended(ids))
            for ids, scored in zip(tokens, logprobs, strict=True)
        ]

    def _has_ended(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.stop_ids or self.stop_strings.end(tokens, len(tokens) - 1) is not None

    def _prefill(self, tree: PrefixTree) -> tuple[Tensor, Tensor]:
        """The keys and values of the tree's tokens, and their last hidden states."""
        shape, count = self.model.config, len(tree.tokens)
        head_dim = self.model.model.layers[0].self_attn.head_dim
        size = (shape.num_hidden_layers, 2, 1, shape.num_key_value_heads, count, head_dim)
        held, hidden = torch.empty(size, dtype=self.model.dtype, device=self.device), []
        for start in range(0, count, PREFILL_TOKENS):
            stop = min(start + PREFILL_TOKENS, count)
            attention = Prefill(tree, held, start, stop)
            hidden.append(self._forward(tree.tokens[None, start:stop], tree.positions[None, start:stop], attention)[0])
        return held, torch.cat(hidden)

    def _forward(self, ids: ArrayLike, positions: ArrayLike, attention: Prefill | DecodingCache) -> Tensor:
        if self.closed.is_set():
            raise RunError("The sampler was closed.")
        inputs = torch.as_tensor(np.array([ids, positions]), device=self.device)
        output = self.model.model(inputs[0], position_ids=inputs[1], use_cache=False, attention=attention)
        return output.last_hidden_state

    @torch.inference_mode()
    def logprobs(self, tokens: np.ndarray) -> list[np.ndarray]:
        logits = self.model.lm_head(self._prefill(PrefixTree([tokens]))[1][:-1]).float()
        return [logits.log_softmax(1).cpu().numpy()[np.arange(len(logits)), tokens[1:]]]

    def tensor_name(self, name: str) -> str:
        return name

    def send(self, bucket: Bucket, version: str) -> None:
        assert isinstance(bucket, dict)
        for name, tensor in bucket.items():
            self.model.get_parameter(name).copy_(tensor)

    def checksums(self) -> list[list[dict[str, str]]]:
        return [[{name: str(checksum(parameter)) for name, parameter in self.model.named_parameters()}]]

    def commit(self, version: str) -> None:
        """No cache outlives a call, so there is nothing to forget, to free, or to lose."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...

    def recover(self) -> None: ...

    def close(self) -> None:
        self.closed.set()
        self.worker.shutdown()

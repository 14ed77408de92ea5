"""Compares a self-test's run with plain Transformers in fp32, on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.base.run_folder import RunFolder, step_name
from megatron_polygrpo.config.cards import GIB
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.resolve import replicas, starts_servers
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.learner.sampler_gap import gap_limit
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.checkpoint_format import Checkpoint, moment_name
from megatron_polygrpo.models.locate import Model, locate_model
from megatron_polygrpo.models.pieces import read_tensor
from megatron_polygrpo.models.weight_map import trained_weights
from megatron_polygrpo.planning.memory import worst_stage


class GradientError(NamedTuple):
    """Of the worst tensor, relative to its right gradient."""

    distance: float
    scale: float  # the part along the right gradient. Rounding is noise and leaves little there; most faults do not.

    def within(self, limit: GradientError) -> bool:
        return self.distance < limit.distance and self.scale < limit.scale

    def against(self, limit: GradientError) -> str:
        return (
            f"{self.distance:.2g} from Transformers' (limit {limit.distance}), "
            f"and {self.scale:.2g} in scale (limit {limit.scale})."
        )


GRADIENT_LIMITS = {
    "fp32": GradientError(0.005, 0.005),
    "bf16": GradientError(0.08, 0.03),
    "fp8": GradientError(0.4, 0.12),
}
LEAST_KEPT = 0.9  # of an adapter's change, once it is merged


class Check(NamedTuple):
    """One line of the self-test's output."""

    verdict: str
    subject: str
    text: str


def check_run(run: RunFolder) -> Iterator[Check]:
    """The run has every step's checkpoint, and was resumed for its last step."""
    config, steps = apply_overrides(Config(), [str(run.config)]), list(read_json_lines(run.metrics))
    last, start = len(steps), locate_model(config.model.path)
    limit, most = gap_limit(config.train, config.rollout.temperature), GRADIENT_LIMITS[config.train.precision]
    rollout = config.rollout
    servers = f"{replicas(config)} x TP {rollout.tp}, {rollout.placement}, by {rollout.transport}"
    layout = f"{config.run.device}, {config.train.precision}, {config.parallel}"
    samplers = servers if starts_servers(config) else "embedded"
    yield Check("ok", "Training", f"{last} steps: {layout}; samplers: {samplers}")

    drift, gradient = _replay(config, start.folder, run.rollout_file(1))
    gap = steps[0]["sampler_gap"]
    text = (
        f"The learner's are {gap:.2g} from the sampler's, and those {drift:.2g} from Transformers' (limit {limit:.2g})."
    )
    yield _check(gap + drift < limit, "Log-probs", text)
    error = _gradient_error(config, start.arch, 1, gradient)
    yield _check(error.within(most), "Gradients", f"The worst tensor's is {error.against(most)}")

    drift, gradient = _replay(config, run.earlier_export(last - 1), run.rollout_file(last))
    stale, _ = _replay(config, start.folder, run.rollout_file(last))
    text = f"Checksums agree. The sampler is {drift:.2g} from the trained model, and {stale:.2g} from the starting one."
    yield _check(drift < min(limit, stale / 2), "Weight sync", text)
    error = _gradient_error(config, start.arch, last, gradient)
    text = f"After it, Adam's state and the next gradient are {error.against(most)}"
    yield _check(error.within(most), "Resume", text)

    if config.train.lora_rank and config.train.precision != "fp32":
        kept = _share_kept(config, start, last, run.export)
        text = f"Merging keeps {kept:.0%} of the changes that are too small for BF16 (at least {LEAST_KEPT:.0%})."
        yield _check(kept > LEAST_KEPT, "LoRA", text)

    if config.run.device == "cuda":
        # Step 1 makes the workspaces. A leak in publishing is a good part of the model at every step.
        growth = sum(step["gpu_growth_gib"] for step in steps[2:-1]) * GIB
        shard = worst_stage(config, start.arch).weights
        text = f"From step 2 to step {last - 1}, memory grew by at most {growth / 2**20:.2f} MiB on a GPU."
        yield _check(growth < shard, "Memory", text)
    seconds = median(step["seconds/step"] for step in steps[1:-1])
    speed = median(step["tokens_per_second"] for step in steps[1:-1])
    yield Check(
        "", "Speed", f"{seconds:.2f} s a step, {speed:,.0f} tokens a second. At this size that is all overhead."
    )


def _check(passed: bool, subject: str, text: str) -> Check:
    return Check("ok" if passed else "FAILED", subject, text)


def replay_logprobs(model: torch.nn.Module, row: dict[str, Any], temperature: float) -> Tensor:
    """Of a saved rollout's response, under a Transformers model."""
    prompt, response = row["prompt_ids"], row["response_ids"]
    logits = model(torch.tensor([prompt + response]), logits_to_keep=len(response) + 1).logits[0, :-1]
    return (logits / temperature).log_softmax(1)[range(len(response)), response]


def _replay(config: Config, weights: Path, rollouts: Path) -> tuple[float, dict[str, Tensor]]:
    """How far the sampler's mean log-probs are from this model's, and the policy gradient on those responses."""
    model = _load(weights)
    rows = list(read_json_lines(rollouts))
    drifts = []
    for row in rows:
        logprob = replay_logprobs(model, row, config.rollout.temperature).mean()
        (-row["advantage"] * logprob / len(rows)).backward()
        drifts.append(abs(logprob.item() - row["mean_logprob"]))
    return fmean(drifts), {name: cast(Tensor, parameter.grad) for name, parameter in model.named_parameters()}


def _gradient_error(config: Config, arch: Architecture, step: int, expected: dict[str, Tensor]) -> GradientError:
    """The gradient that a step applied shows in how it moved Adam's first moment."""
    train, applied = config.train, _stored(config, arch, step, "exp_avg")
    if step > 1:
        before = _stored(config, arch, step - 1, "exp_avg")
        applied = {name: applied[name] - train.adam_beta1 * before[name] for name in applied}
    if train.lora_rank:  # B's gradient follows from the merged matrix's. The first step leaves A as it was.
        adapters, scale = _stored(config, arch, max(1, step - 1), None), train.lora_alpha / train.lora_rank
        expected = {
            name.replace("lora_A", "lora_B"): scale * expected[name.replace(".lora_A", "")] @ down.T
            for name, down in adapters.items()
            if "lora_A" in name
        }
    errors = []
    for name, right in expected.items():
        error = (applied[name] / (1 - train.adam_beta1) - right) / right.norm()
        errors.append(torch.stack([error.norm(), (error * right).sum().abs() / right.norm()]))
    return GradientError(*torch.stack(errors).amax(0).tolist())


def _share_kept(config: Config, start: Model, step: int, export: Path) -> float:
    """A real run's changes are mostly under half a BF16 step, so this looks only at those that are."""
    adapters = {name: matrix.bfloat16().float() for name, matrix in _stored(config, start.arch, step, None).items()}
    base, merged = (_load(folder).state_dict() for folder in (start.folder, export))
    scale = config.train.lora_alpha / config.train.lora_rank
    kept = wanted = 0.0
    for name in (name.replace(".lora_A", "") for name in adapters if "lora_A" in name):
        down, up = (adapters[name.replace(".weight", f".lora_{part}.weight")] for part in "AB")
        change = scale * up @ down
        is_small = (base[name] + change).bfloat16() == base[name]
        kept += float(((merged[name] - base[name]) * change.sign())[is_small].sum())
        wanted += float(change[is_small].abs().sum())
    return kept / wanted


def _load(folder: Path) -> torch.nn.Module:
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _stored(config: Config, arch: Architecture, step: int, moment: str | None) -> dict[str, Tensor]:
    """A checkpoint's weights, or one of their moments."""
    checkpoint = Checkpoint(RunFolder(config.run.dir).checkpoint_root / step_name(step), arch)
    tensors: dict[str, Tensor] = {}
    for weight in trained_weights(arch, config.train.lora_rank):
        stored = replace(weight, name=moment_name(moment, weight)) if moment else weight
        tensors |= {name: read_tensor(checkpoint, stored, name, torch.float32) for name in weight.sources}
    checkpoint.verify()
    return tensors

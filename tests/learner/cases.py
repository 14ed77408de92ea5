"""Learning problems on which a wrong learner would differ from the reference."""

import dataclasses

import numpy as np
import torch
from transformers import AutoTokenizer

from megatron_polygrpo.algorithm.advantages import group_advantages, group_samples, kl_weight
from megatron_polygrpo.base.records import Completion, Group, Problem, Prompt, Response, Sample
from megatron_polygrpo.base.token_masks import Constraint
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.scripts import script_masks, token_bytes
from megatron_polygrpo.grading.custom import Hook, with_advantages
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.lora import FreshAdapters
from megatron_polygrpo.models.pieces import read_tensor
from megatron_polygrpo.models.weight_map import trained_weights
from tests import tiny
from tests.learner import reference
from tests.own_method import write_examples

SETTINGS = [
    *("run.device=cpu", "train.precision=fp32", "train.lr=1e-3", "train.updates_per_step=2", "method.beta=0.1"),
    *("train.questions_per_step=4", "method.constrained=2", "rollout.temperature=0.7", "train.micro_batch_tokens=96"),
    *("train.weight_decay=1.0", "train.max_grad_norm=0.5", "method.clip=0.02"),
    "train.max_sampler_gap=9",  # the sampler's log-probs are made up, so that importance weights matter
]


def make_case(
    folder,
    settings=(),
    cuts=(),
    tied_groups=(1,),
    tied_weight=8.0,
    prompt=(3, 30),
    steps=3,
    shared="some",
    kl_groups=None,
    own_advantages=None,
    constrained=False,
    **model,
):
    """The reference is a perturbed policy, lengths are uneven, and some importance weights reach their cap.

    A group's prompts share "all", "some" or "none" of their tokens. With "some", other groups share the first two.
    """
    policy = tiny.make_model(folder / "policy", **{"num_hidden_layers": 5, "hidden_size": 32} | model)
    hf, rng = reference.load(policy), np.random.default_rng(0)
    config = apply_overrides(Config(), [*SETTINGS, *settings])
    samples, questions = [], [rng.integers(tiny.VOCAB, size=rng.integers(*prompt)) for _ in range(9)]
    masks, first_states = None, {}
    if constrained:
        tokens = token_bytes(AutoTokenizer.from_pretrained(policy), hf.config.vocab_size)
        masks, first_states = script_masks(["ru", "zh"], tokens, [258])
    with torch.no_grad():
        for group in np.repeat(range(config.train.questions_per_step), 1 + config.method.constrained).tolist():
            ids, response = (rng.integers(tiny.VOCAB, size=rng.integers(*span)) for span in (prompt, (1, 25)))
            if shared != "none":
                ids = np.concatenate([[7, 7], questions[group], ids[: 0 if shared == "all" else len(ids) % 4]])
                response[:2] = response[:2] if len(samples) % 3 == 2 else group  # responses may begin alike too
            sample = Sample(ids, response, None, group=group)
            if state := first_states.get([None, "ru", "zh"][len(samples) % 3]):
                sample = under_mask(sample, Constraint(masks, state, len(ids)), rng)
            sampled = reference.logprobs(hf, ids, sample.response, 0.7, reference.allowed_for(sample, masks)).numpy()
            sampled = (sampled + rng.normal(0, 0.5, len(response))).astype(np.float32)
            sample = dataclasses.replace(sample, logprobs=sampled, advantage=float(rng.normal()))
            if kl_groups:
                sample = dataclasses.replace(sample, kl_scale=4.0 * (group in kl_groups))
            tied = dataclasses.replace(sample, advantage=0.0, weight=tied_weight)
            samples.append(tied if group in tied_groups else sample)
        for parameter in hf.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.02)
    if own_advantages:
        samples = within_language(folder, config, samples, own_advantages)
    hf.save_pretrained(folder / "original")
    original = policy if config.train.lora_rank else folder / "original"
    case = {"config": config, "policy": policy, "original": original, "samples": samples, "steps": steps, "cuts": cuts}
    return case | {"masks": masks}


def under_mask(sample, constraint, rng):
    """With a random response that the mask allows."""
    state, response = constraint.state, []
    for _ in sample.response:
        response.append(int(rng.choice(np.flatnonzero(constraint.masks.allowed(state)))))
        state = constraint.masks.after(state, response[-1:])
    return dataclasses.replace(sample, response=np.array(response), mask_states=constraint.states(np.array(response)))


def within_language(folder, config, samples, part):
    """Under the documented advantage function. The KL is on the "even" or the "odd" groups, or the "whole" step.

    Group 1 is tied and has advantages. Group 3 is not tied and has none, being alone in its languages.
    """
    rewards = [[1, 0, 2], [1, 1, 1], [0, 2, 0], [0, 1, 2]]
    groups = []
    for index, earned in enumerate(rewards):
        languages = ["sw", "th", "bn"] if index == 3 else [None, "de", "zh"]
        responses = [
            Response(Prompt(code, "", s.prompt, 0), Completion(s.response, s.logprobs, False), "", None, {"r": reward})
            for s, code, reward in zip(samples[3 * index :], languages, earned, strict=False)
        ]
        groups.append(Group(index, Problem("", ""), responses, group_advantages(earned)))
    groups = with_advantages(Hook("method.advantages", f"{write_examples(folder)}:within_language", 60), groups)
    if part == "whole":  # by hand, so that the oracle owes nothing to the thinning
        advantages = [advantage for group in groups for advantage in group.advantages]
        return [dataclasses.replace(s, advantage=a, weight=1.0) for s, a in zip(samples, advantages, strict=True)]
    config.train.tied_keep = 0.5
    step = next(step for step in range(99) if bool(kl_weight(0, 4, 0.5, 0, step)) == (part == "even"))
    return [sample for group in groups for sample in group_samples(config, group, step)]


def expected_for(case):
    arch, rank = read_architecture(case["policy"]), case["config"].train.lora_rank
    weights, fresh = trained_weights(arch, rank) if rank else [], FreshAdapters(arch, rank, 0)
    adapters = {name: read_tensor(fresh, weight, name, torch.float32) for weight in weights for name in weight.sources}
    return reference.train(
        case["policy"], case["original"], case["samples"], case["config"], case["steps"], adapters, case.get("masks")
    )


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_polygrpo.algorithm.advantages import group_advantages, group_samples, kl_weight
from megatron_polygrpo.algorithm.loss import LossInputs, policy_loss, sequence_log_ratio
from megatron_polygrpo.algorithm.prompts import conversation, draw_languages
from megatron_polygrpo.base.records import Completion, Group, Problem, Prompt, Response
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config, MethodConfig, PromptConfig

PROBLEM = Problem("Wie viel?", "1", "de")


@given(st.floats(-1e6, 1e6), st.integers(2, 64))
def test_equal_rewards_give_exactly_zero(reward, count):
    assert group_advantages([reward] * count) == [0.0] * count


def test_rewards_equal_but_for_rounding_are_tied():
    assert group_advantages([0.35] * 7) == [0.0] * 7
    assert group_advantages([0.1 + 0.2, 0.3]) == [0.0, 0.0]


def test_advantages_use_the_sample_standard_deviation():
    assert group_advantages([2, 0, 1]) == pytest.approx([1, -1, 0])


@pytest.mark.parametrize(("groups", "keep", "kept"), [(16, 0.125, 2), (4, 0.125, 1), (5, 1.0, 5)])
def test_every_step_takes_the_kl_on_its_share_and_every_group_has_a_mean_weight_of_one(groups, keep, kept):
    weights = np.array([[kl_weight(index, groups, keep, 0, step) for index in range(groups)] for step in range(4000)])
    assert set(np.count_nonzero(weights, axis=1)) == {kept} and weights.mean(0) == pytest.approx(1, abs=0.15)


def test_tied_groups_and_the_reference_pass_are_thinned_by_one_draw():
    def response(truncated):
        return Response(Prompt(None, "", np.ones(2), 0), Completion(np.ones(3), np.zeros(3), truncated), "", None, {})

    def weights(advantages, *settings):
        config = apply_overrides(Config(), ["train.questions_per_step=8", *settings])
        groups = [Group(index, PROBLEM, [response(False), response(True)], advantages) for index in range(8)]
        return np.array(
            [[(s.weight, s.kl_scale, not s.masked) for s in group_samples(config, group, 1)] for group in groups]
        ).T

    (tied, _, _), (untied, kl_scale, _) = weights([0, 0]), weights([1, -1])
    assert (tied == kl_scale).all() and sorted(tied[0]) == [0] * 7 + [8] and (untied == 1).all()
    assert (weights([0, 0], "train.tied_keep=1") == 1).all() and (weights([1, -1], "train.tied_keep=1") == 1).all()
    assert sorted(weights([0, 0], "method.beta=0.004")[0, 0]) == [0] * 4 + [2] * 4
    assert (weights([0, 0], "method.beta=0.04") == 1).all() and (weights([1, -1], "method.beta=0.04") == 1).all()
    assert (weights([0, 0], "method.beta=0.04", "train.tied_keep=0.125")[0] == tied).all()
    masked, _, counted = weights([1, -1], "method.mask_truncated=true")
    assert masked.T.tolist() == counted.T.tolist() == [[1, 0]] * 8


def test_advantages_may_be_left_unscaled():
    assert group_advantages([4, 0, 2], scaled=False) == [2, -2, 0]


def test_gspo_has_the_gradient_of_the_sequence_ratio():
    new, old = torch.tensor([-1.0, -2.0, -0.5], requires_grad=True), torch.tensor([-1.1, -1.9, -0.7])
    (expected,) = torch.autograd.grad(-1.5 * (new - old).mean().exp(), new)
    log_ratio = sequence_log_ratio(new.detach(), old, torch.zeros(3, dtype=torch.long), 1)
    terms = policy_loss(
        MethodConfig(), new, LossInputs(torch.full((3,), 1.5), torch.ones(3), old, old, None, log_ratio)
    )
    torch.testing.assert_close(torch.autograd.grad(terms.loss.mean(), new)[0], expected)


@pytest.mark.parametrize("extreme", [-1e4, -200.0])
def test_extreme_logprobs_overflow_nothing(extreme):
    values = torch.cartesian_prod(*[torch.tensor([0.0, extreme])] * 4)
    new = values[:, 0].clone().requires_grad_()
    loss = policy_loss(MethodConfig(), new, LossInputs(-torch.ones(16), torch.ones(16), *values.T[1:])).loss.sum()
    assert math.isfinite(loss.item()) and torch.autograd.grad(loss, new)[0].isfinite().all()


@given(st.integers(0, 2**62), st.integers(1, 25))
def test_no_language_repeats_while_others_are_left(seed, count):
    free, *asked = draw_languages(MethodConfig(constrained=count), PROBLEM, seed)
    assert free is None and len(asked) == count
    assert all(len(set(asked[start : start + 10])) == len(asked[start : start + 10]) for start in (0, 10, 20))


def test_languages_are_drawn_evenly():
    counts = Counter(code for seed in range(2000) for code in draw_languages(MethodConfig(free=0), PROBLEM, seed))
    assert len(counts) == 10 and all(700 < count < 900 for count in counts.values())
    assert draw_languages(MethodConfig(free=0, languages=["question"]), PROBLEM, 0) == ["de"] * 4


def test_braces_in_a_template_or_a_question_stay_text():
    prompt = PromptConfig(template=r"{question} \boxed{}{instruction}", instruction=" In {language}.")
    assert conversation(prompt, r"\1 {instruction}", "th")[0]["content"] == r"\1 {instruction} \boxed{} In Thai."
    assert conversation(prompt, "Q", None)[0]["content"] == r"Q \boxed{}"

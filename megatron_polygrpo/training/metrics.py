"""A step's figures about its responses. The learner adds its own."""

from collections.abc import Callable, Sequence
from statistics import fmean

from megatron_polygrpo.base.records import Group, Response
from megatron_polygrpo.training.language_metrics import language_metrics

PER_RESPONSE: dict[str, Callable[[Response], float]] = {
    "reward": lambda response: response.reward,
    "format": lambda response: response.grade.format,
    "too_short": lambda response: response.grade.too_short,
    "truncated": lambda response: response.completion.truncated,
    "response_length": lambda response: len(response.completion.tokens),
}


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    responses = [response for group in groups for response in group.responses]
    labelled = [response for group in groups if group.problem.answer for response in group.responses]
    by_language = _by_language(responses)

    metrics = {name: fmean(map(value, responses)) for name, value in PER_RESPONSE.items()}
    if labelled:
        metrics["accuracy"] = _accuracy(labelled)
        metrics |= {f"accuracy/{code}": _accuracy(theirs) for code, theirs in sorted(_by_language(labelled).items())}
    metrics |= {
        "tied": fmean(group.tied for group in groups),
        "with_gradient": fmean(group.has_gradient for group in groups),
        "groups": len(groups),
        "grading_failures": sum(response.grade.failed for response in responses),
        "prompt_length": fmean(len(response.prompt.tokens) for response in responses),
        "tokens/prompt": sum(len(response.prompt.tokens) for response in responses),
        "tokens/sampled": sum(len(response.completion.tokens) for response in responses),
    }
    metrics |= {f"rewards/{name}": fmean(r.rewards[name] for r in responses) for name in responses[0].rewards}
    for name, value in PER_RESPONSE.items():
        metrics |= {f"{name}/{code}": fmean(map(value, theirs)) for code, theirs in sorted(by_language.items())}
    metrics["stale_tokens"] = _stale_share(responses)
    metrics |= {f"stale_tokens/{code}": _stale_share(theirs) for code, theirs in sorted(by_language.items())}
    return metrics | language_metrics(groups)


def _by_language(responses: Sequence[Response]) -> dict[str, list[Response]]:
    by_language: dict[str, list[Response]] = {}
    for response in responses:
        by_language.setdefault(response.prompt.language or "free", []).append(response)
    return by_language


def _accuracy(responses: Sequence[Response]) -> float:
    return fmean(response.grade.correct for response in responses)


def _stale_share(responses: Sequence[Response]) -> float:
    completions = [response.completion for response in responses]
    return sum(done.stale for done in completions) / sum(len(done.tokens) for done in completions)

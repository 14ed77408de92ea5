"""Which languages a step's responses were asked for, and were written in."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from megatron_polygrpo.base.languages import FEWEST_JUDGED
from megatron_polygrpo.base.records import Group, Response

CODE_SWITCHED_SHARE = 0.2  # of the prose, outside its largest language


def language_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Rates over the responses to which each applies. One that rests on too few with any words is left out."""
    responses = [response for group in groups for response in group.responses]
    told = [response for response in responses if response.prompt.language]
    free = [response for response in responses if not response.prompt.language]
    rates = {
        "as_asked": _rate(told, lambda response: response.as_asked),
        "as_question": _rate(responses, lambda response: response.as_question),
        "free_as_question": _rate(free, lambda response: response.as_question),
        "code_switched": _rate(responses, _is_code_switched),
        "unmeasured": fmean(response.as_asked is None for response in told) if told else None,
    }
    asked = Counter(response.prompt.language for response in told)
    for language in asked if rates["as_asked"] is not None else ():
        theirs = [response for response in told if response.prompt.language == language]
        # A small step has few responses in any one language, but they are a fair sample if none was left out.
        rates[f"as_asked/{language}"] = _rate(
            theirs, lambda response: response.as_asked, min(len(theirs), FEWEST_JUDGED)
        )
    metrics = {f"written_in/{name}": rate for name, rate in rates.items() if rate is not None}
    for name, counts in (("written_in/free", Counter(each.written_in or "none" for each in free)), ("asked", asked)):
        metrics |= {f"{name}/{language}": count / counts.total() for language, count in counts.items()}
    return dict(sorted(metrics.items()))


def _rate(
    responses: Sequence[Response], verdict: Callable[[Response], bool | None], fewest: int = FEWEST_JUDGED
) -> float | None:
    """Where most responses are bare sums, the few with words are no fair sample, however large the step."""
    if 2 * sum(bool(response.written_in) for response in responses) < len(responses):
        return None
    judged = [(value, response) for response in responses if (value := verdict(response)) is not None]
    with_words = sum(bool(response.written_in) for _, response in judged)
    return fmean(value for value, _ in judged) if with_words >= fewest else None


def _is_code_switched(response: Response) -> bool:
    return max(response.language_shares.values(), default=1.0) <= 1 - CODE_SWITCHED_SHARE

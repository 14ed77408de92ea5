"""Rival methods' rewards. They use only public names, so any of them can be copied into a file of your own."""

from megatron_polygrpo import Problem, Response, needs_question_language, same_answer


@needs_question_language
def question_language(problem: Problem, response: Response) -> float:
    """M-Thinker's soft reward. A language that the detector does not know cannot be got wrong."""
    return 0.0 if response.as_question is False else 0.1


@needs_question_language
def strict_language(problem: Problem, response: Response) -> float:
    """M-Thinker's strict reward, without its model judge."""
    if response.as_question is False or not response.grade.format:
        return -1.0
    return float(response.grade.correct)


def self_consistency(problem: Problem, responses: list[Response]) -> list[float]:
    """1 for the commonest answer, if at least two responses give it."""
    answers = [(each.grade.extracted, each.prompt.language or each.written_in) for each in responses]
    votes = [sum(same_answer(a, b, ours, b_language=theirs) for b, theirs in answers) for a, ours in answers]
    return [float(count == max(votes) > 1) for count in votes]

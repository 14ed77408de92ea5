"""What method.script_constrained gains in obedience, and costs in accuracy and sampling speed, before any training."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from statistics import fmean

from megatron_polygrpo.base.records import Problem, Response
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.config.resolve import resolve_auto
from megatron_polygrpo.data.problems import load_problems, subset
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.evaluation.strictness import is_leniently_right
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.models.locate import locate_model
from megatron_polygrpo.rollout.standalone import open_sampler


def describe(answered: Sequence[tuple[Problem, Response]]) -> str:
    """A response with no words has not obeyed."""
    obeyed = fmean(bool(response.as_asked) for _, response in answered)
    right = fmean(is_leniently_right(problem, response) for problem, response in answered)
    well_formed = fmean(response.grade.format for _, response in answered)
    tokens = fmean(len(response.completion.tokens) for _, response in answered)
    wordless = fmean(response.as_asked is None for _, response in answered)
    language = f"obeyed {obeyed:.0%}, no words {wordless:.0%}"
    return f"{language}, right {right:.0%}, format {well_formed:.0%}, {tokens:.0f} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--languages", default="ru,zh")
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--show", type=int, default=0, help="print this many masked responses")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = load_config(args.config, [*args.settings, f"run.dir={scratch}", "rollout.backend=embedded"])
    config.eval.max_new_tokens = config.rollout.max_new_tokens
    resolve_auto(config, "cuda" if config.run.device == "cuda" else "cpu")
    model = locate_model(config.model.path)
    prompter = Prompter(model.folder, config.prompt, model.arch.vocab)
    problems = subset(list(load_problems(config.data)), args.questions)
    grader = RewardFunction(config.reward)
    languages = args.languages.split(",")

    with open_sampler(config, model, prompter.stop_ids, prompter.stop_strings) as sampler:
        for way in ("plain", "masked"):
            if way == "masked":
                prompter.constrain(languages)
            seeds = (range(n * len(languages), (n + 1) * len(languages)) for n in range(len(problems)))
            groups = [prompter.prompts(each.question, languages, next(seeds)) for each in problems]
            start = time.process_time()
            futures = sampler.submit(groups, config.rollout.temperature, config.rollout.max_new_tokens)
            written = [future.result() for future in futures]
            seconds = time.process_time() - start
            answered = [
                (problem, grader.graded(problem, prompt, done, prompter.decode(done.tokens)))
                for problem, prompts, completions in zip(problems, groups, written, strict=True)
                for prompt, done in zip(prompts, completions, strict=True)
            ]
            tokens = sum(len(response.completion.tokens) for _, response in answered)
            print(f"{way}: {seconds:.1f} CPU seconds, {tokens / seconds:.0f} tokens a second")
            for place, language in enumerate(languages):
                print(f"  {language}: {describe(answered[place :: len(languages)])}")
    for _, response in answered[: args.show]:
        print(response.prompt.language, response.written_in, repr(response.text))


if __name__ == "__main__":
    main()

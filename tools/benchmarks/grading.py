"""Grading's speed against math-verify's, and how its time grows with a response's length."""

import argparse
import time
from collections.abc import Callable
from functools import partial

from babel.numbers import format_decimal
from math_verify import parse, verify

from megatron_polygrpo.algorithm.prompts import conversation
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.layouts import read_answer
from megatron_polygrpo.data.sources import find_sources
from megatron_polygrpo.grading.grader import grade


def rate(jobs: list[Callable[[], bool]]) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    right = sum(job() for job in jobs)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"{len(jobs) / cpu:9,.0f} a CPU second, {len(jobs) / wall:9,.0f} a second; {right} of {len(jobs)} right"


def ours(response: str, answer: str, language: str = "en", prompt: str = "") -> bool:
    return grade(response, answer, asked=language, prompt=prompt).correct


def theirs(response: str, answer: str, language: str, prompt: str) -> bool:
    return verify(parse(answer), parse(response))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", help="GSM8K's training split; its worked solutions are the responses")
    (source,) = find_sources(parser.parse_args().gsm8k, lambda _: True)
    config = Config()
    plain, dressed = [], []
    for index, (_, row) in enumerate(source.rows):
        language = config.method.languages[index % len(config.method.languages)]
        prompt = conversation(config.prompt, row["question"], language)[0]["content"]
        answer = read_answer(row["answer"])
        local = format_decimal(int(answer.replace(",", "")), locale=language, numbering_system="default")
        thinking = f"[Thinking]\n{row['answer'].rpartition('####')[0]}#### "
        plain.append((thinking + answer, answer, language, prompt))
        dressed.append((f"{thinking}**{local} dollars**", answer, language, prompt))

    for name, cases in (("a bare number", plain), ("local marks, bold and a unit", dressed)):
        for case in cases[:100]:  # loads CLDR and the grammar
            ours(*case), theirs(*case)
        print(name)
        print("  polygrpo   ", rate([partial(ours, *case) for case in cases]))
        print("  math-verify", rate([partial(theirs, *case) for case in cases[-1000:]]))
    for sentences in (10**2, 10**3, 10**4, 10**5):
        response = "[Thinking]\n" + "So 2 + 2 = 4, as was shown.\n" * sentences + "#### 4"
        print(
            f"{len(response):9,} characters",
            rate([partial(ours, response, "4")] * max(1, 100 * len(plain) // sentences)),
        )


if __name__ == "__main__":
    main()

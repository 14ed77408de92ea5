"""Show how a training file is read."""

import argparse
import json
from collections import Counter
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.printing import print_as_utf8
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.config.recipes import recipe_names
from megatron_polygrpo.config.settings import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="FILE",
        help="files, folders, globs or Hub ids; and any recipe, variant, config or key=value, as for `train`",
    )
    parser.add_argument("--json", action="store_true", help="print each problem as one JSON line")


def run(args: argparse.Namespace) -> None:
    from megatron_polygrpo.config.checks import check_config
    from megatron_polygrpo.config.reading import apply_overrides
    from megatron_polygrpo.data.problems import read_sources, select_problems

    print_as_utf8()
    overrides = [word for word in args.sources if _is_override(word)]
    if sources := [word for word in args.sources if word not in overrides]:
        overrides.append(f"data.train={json.dumps(sources, ensure_ascii=False)}")
    config = apply_overrides(Config(), overrides)
    require(bool(config.data.train), "There is no data to read. Give a file, or a config that sets data.train.")
    check_config(config)
    readings = list(read_sources(config.data, worked=config.method.is_supervised))
    problems = select_problems(readings, config.data.limit)
    if args.json:
        for problem in problems:
            line = {"question": problem.question, "answer": problem.answer, "language": problem.language}
            line |= {"response": problem.worked} if problem.worked else {}
            print(json.dumps(line, ensure_ascii=False))
        return

    for reading in readings:
        columns = ", ".join(f"{role}: {'.'.join(column)}" for role, column in reading.columns.items())
        print(f"{reading.name}: {len(reading.problems):,} read ({columns})")
    counts = Counter(problem.language or "unknown" for problem in problems)
    print(f"\nProblems: {len(problems):,} ({', '.join(f'{name} {count:,}' for name, count in counts.most_common())})")
    _print_group(config, problems[0])


def _is_override(word: str) -> bool:
    key, equals, _ = word.partition("=")
    is_shipped = word.startswith("variants/") or not {word, f"variants/{word}"}.isdisjoint(recipe_names())
    is_config = word.endswith((".yaml", ".yml")) or (is_shipped and not Path(word).exists())
    return is_config or (bool(equals) and "/" not in key and not Path(word).exists())


def _print_group(config: Config, problem: Problem) -> None:
    from megatron_polygrpo.algorithm.prompts import conversation, draw_languages, draw_wordings, first_words

    print(f"\nA group for {problem.place}, whose answer is {problem.answer or 'not known'}")
    languages = draw_languages(config.method, problem, config.run.seed)
    for language, wording in zip(languages, draw_wordings(config.prompt, languages, config.run.seed), strict=True):
        print(f"\n--- {language or 'free'} ---")
        for turn in conversation(config.prompt, problem.question, language, wording):
            print(f"{turn['role']}: {turn['content']}")
        if words := first_words(config.prompt, language):
            print(f"assistant, after the thinking tag: {words}")
        if config.method.is_supervised:
            print(f"assistant: {problem.worked}")

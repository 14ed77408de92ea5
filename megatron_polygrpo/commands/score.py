"""Grade saved responses, as training would."""

import argparse
import json
import logging
from pathlib import Path

from megatron_polygrpo.base.printing import print_as_utf8

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="JSON Lines with response, answer and optionally language")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="reward and prompt.style settings, or a config that has them"
    )


def run(args: argparse.Namespace) -> None:
    from megatron_polygrpo.config.checks import check_config
    from megatron_polygrpo.config.reading import apply_overrides
    from megatron_polygrpo.config.settings import Config
    from megatron_polygrpo.data.responses import in_groups, read_responses
    from megatron_polygrpo.grading.rewards import RewardFunction

    print_as_utf8()
    config = apply_overrides(Config(), args.overrides)
    check_config(config)
    reward_function = RewardFunction(config.reward)
    saved = read_responses(args.file, config.prompt.style, config.data.unlabelled)
    for group in in_groups(saved) if config.reward.group else ([each] for each in saved):
        problem = group[0][0]
        responses = [reward_function(*each) for each in group]
        reward_function.add_group_rewards(problem, responses)
        for (own, *_), response in zip(group, responses, strict=True):
            grade = response.grade
            if grade.failed:
                log.warning("%s: the comparison ran out of time or memory, so the answer counts as wrong.", own.place)
            line = {"extracted": grade.extracted, "correct": grade.correct if own.answer else None}
            line |= {"format": grade.format}
            detected = {"written_in": response.written_in} if config.reward.detector or config.reward.language else {}
            print(json.dumps({**line, "reward": response.reward, **detected}, ensure_ascii=False))

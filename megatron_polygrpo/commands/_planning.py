"""What `plan` and `submit` have in common, so that they choose the same layout."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.commands._arguments import read_config
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.models.locate import find_architecture
from megatron_polygrpo.planning.layouts import propose
from megatron_polygrpo.planning.plan import for_cluster
from megatron_polygrpo.planning.timing import Work, assumed_work

ASSUMED = "assumed"


def add_layout_options(parser: ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, metavar="N", help="take the fastest layout that fits this many GPUs")
    parser.add_argument("--like", metavar="RUN", help="take the lengths and ties of this run; unset, those of run.dir")
    parser.add_argument("--prompt-tokens", type=int, help="the mean")
    parser.add_argument("--response-tokens", type=int, help="the mean; if unknown, the cost is given as a range")
    parser.add_argument("--tied", type=float, help="the share of tied groups")


def with_layout(args: Namespace) -> tuple[Config, list[str]]:
    """The config as its job will run it, and the settings that `--gpus` added to it."""
    config = read_config(args)
    if args.gpus is None:
        return for_cluster(config), []
    if config.rollout.max_staleness:
        config.rollout.placement = "separate"
    config = for_cluster(config)
    require(args.gpus > 0 and config.run.device == "cuda", "--gpus needs a positive number, and a run on GPUs.")
    proposal = propose(config, find_architecture(config.model), args.gpus, find_work(config, args)[0])
    return for_cluster(read_config(Namespace(config=args.config, extras=[*args.extras, *proposal]))), proposal


def find_work(config: Config, args: Namespace) -> tuple[Work, str]:
    """With where its response length is from."""
    limit = config.rollout.max_new_tokens
    work = assumed_work(config.prompt, limit)
    source = ASSUMED
    run = RunFolder(Path(args.like or config.run.dir).expanduser())
    steps = list(read_json_lines(run.metrics)) if run.is_run and run.metrics.exists() else []
    require(bool(steps) or not args.like, f"--like {args.like} is not a run that has trained a step.")
    if steps:
        trained_with = run.read_record()["settings"]
        is_same_model = trained_with["model.path"] == config.model.path
        # Responses that a lower limit cut off say nothing of their length under this one.
        were_cut = trained_with["rollout.max_new_tokens"] < limit and fmean(step["truncated"] for step in steps) > 0.05
        require(
            not (args.like and were_cut and args.response_tokens is None),
            f"The responses of {run.path} were cut off at a lower rollout.max_new_tokens. Give --response-tokens.",
        )
        if args.like or (is_same_model and not were_cut):
            work = _measured_work(steps, trained_with, config.method.max_refills)
            source = str(run.path)
    given = {name: getattr(args, name) for name in ("prompt_tokens", "response_tokens", "tied")}
    work = work._replace(**{name: value for name, value in given.items() if value is not None})
    require(min(work[:2]) > 0 and 0 <= work.tied <= 1, "Token counts must be positive, and --tied between 0 and 1.")
    work = work._replace(
        response_tokens=min(work.response_tokens, limit), batches=work.batches if args.tied is None else None
    )
    return work, source if args.response_tokens is None else "--response-tokens"


def _measured_work(steps: list[dict[str, Any]], trained_with: dict[str, Any], max_refills: int) -> Work:
    def mean(name: str) -> float:
        return fmean(step[name] for step in steps)

    work = Work(round(mean("prompt_length")), round(mean("response_length")), mean("tied"))
    if max_refills and trained_with.get("method.max_refills") == max_refills:
        return work._replace(batches=mean("groups") / trained_with["train.questions_per_step"])
    return work

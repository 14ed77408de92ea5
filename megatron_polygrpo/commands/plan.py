"""Say whether a run fits, and estimate its memory, disk and time. Needs only the model's config.json."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.commands._arguments import add_config, read_config
from megatron_polygrpo.config.cards import GIB
from megatron_polygrpo.config.resolve import replicas
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.models.locate import find_architecture
from megatron_polygrpo.planning.plan import Plan, for_cluster, make_plan, propose
from megatron_polygrpo.planning.timing import Work, assumed_work

ASSUMED = "assumed"
PHASES = ("sample", "learn", "publish", "offload")


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--gpus", type=int, help="propose a layout for this many GPUs, and plan that")
    parser.add_argument("--like", metavar="RUN", help="take the lengths and ties of this run; unset, those of run.dir")
    parser.add_argument("--prompt-tokens", type=int, help="the mean")
    parser.add_argument("--response-tokens", type=int, help="the mean; if unknown, the cost is given as a range")
    parser.add_argument("--tied", type=float, help="the share of tied groups")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    config = for_cluster(read_config(args))
    work, lengths_from = _find_work(config, args)
    arch = find_architecture(config.model)
    proposal: list[str] = []
    if args.gpus is not None:
        require(args.gpus > 0 and config.run.device == "cuda", "--gpus needs a positive number, and a run on GPUs.")
        proposal = propose(config, arch, args.gpus, work)
        args.extras += proposal
        config = for_cluster(read_config(args))
    count = _count_problems(config)
    summary = _summary(config, make_plan(config, arch, work, count))
    summary |= {"proposal": proposal, "training_problems": count}
    summary |= {"response_tokens": work.response_tokens, "lengths_from": lengths_from}
    if lengths_from == ASSUMED:
        limit = config.rollout.max_new_tokens
        lengths = (min(Work().response_tokens, limit), limit)
        ends = [_summary(config, make_plan(config, arch, work._replace(response_tokens=n), count)) for n in lengths]
        summary["range"] = {key: [end[key] for end in ends] for key in ("seconds_per_step", "gpu_hours", "disk_gib")}
        summary["range"]["response_tokens"] = list(lengths)
    print(json.dumps(summary) if args.json else _describe(config, summary, work))
    if not summary["fits"]:
        sys.exit(1)


def _find_work(config: Config, args: Namespace) -> tuple[Work, str]:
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


def _count_problems(config: Config) -> int | None:
    """Where they are on this machine. A plan downloads no data."""
    from megatron_polygrpo.data.problems import load_problems
    from megatron_polygrpo.data.sources import local_files
    from megatron_polygrpo.data.validation import split_problems, validation_share

    if not all(map(local_files, config.data.train)):
        return None
    problems = load_problems(config.data)
    return len(split_problems(problems, config.data)[0] if validation_share(config.data) else problems)


def _summary(config: Config, plan: Plan) -> dict[str, Any]:
    def gib(size: int) -> float:
        return round(size / GIB, 2)

    gpus = plan.nodes * plan.per_node if config.run.device == "cuda" else 0
    return {
        "fits": not plan.problems,
        "problems": plan.problems,
        "nodes": plan.nodes,
        "gpus": gpus,
        "learner_gib_per_gpu": gib(sum(plan.learner)),
        "learner_gib": {name: gib(size) for name, size in plan.learner._asdict().items()},
        "sampler_gib": {name: gib(size) for name, size in plan.sampler._asdict().items()},
        "peak_gib_per_gpu": gib(plan.gpu_peak),
        "host_gib_per_node": gib(plan.host),
        "checkpoint_gib": gib(plan.checkpoint),
        "disk_gib": gib(plan.disk),
        "seconds_per_step": round(plan.seconds.step, 1),
        "seconds": {name: round(getattr(plan.seconds, name), 1) for name in PHASES},
        "stock_seconds_per_step": round(plan.stock.step, 1),
        "stock_seconds": {name: round(getattr(plan.stock, name), 1) for name in PHASES},
        "rounds": plan.rounds,
        "publish_gib": gib(plan.publish_bytes),
        "batches_per_step": round(plan.batches, 2),
        "steps": plan.steps,
        "gpu_hours": plan.steps and round(plan.steps * plan.seconds.step * gpus / 3600, 1),
    }


def _describe(config: Config, plan: dict[str, Any], work: Work) -> str:
    def parts(values: dict[str, float]) -> str:
        return ", ".join(f"{name.replace('kv_cache', 'KV cache')} {value:.1f}" for name, value in values.items())

    rollout = config.rollout
    machines = f"{plan['gpus']} x {config.cluster.gpu}" if plan["gpus"] else "CPUs"
    servers = (
        f"{replicas(config)} x TP {rollout.tp}, {rollout.placement}" if rollout.backend == "sglang" else "embedded"
    )
    servers = servers if config.needs_sampler else "none"
    hours = f"{plan['steps']} steps, about {plan['gpu_hours']:g} GPU-hours" if plan["steps"] and plan["gpus"] else ""
    refills = f", in {plan['batches_per_step']:.1f} batches with its refills" if config.method.max_refills else ""
    lengths = f"from {plan['lengths_from']}"
    if ends := plan.get("range"):
        shortest, longest = ends["response_tokens"]
        lengths = (
            f"assumed. A step takes {ends['seconds_per_step'][0]:.0f} to {ends['seconds_per_step'][1]:.0f} s with "
            f"responses of {shortest} to {longest} tokens. --like RUN takes them from a short run."
        )
        if hours:
            least, most = ends["gpu_hours"]
            hours = (
                f"{plan['steps']} steps, {least:g} to {most:g} GPU-hours; {plan['gpu_hours']:g} at the lengths above"
            )
    rows = {
        "Proposal": " ".join(plan["proposal"]),
        "Model": f"{config.model.path}, {config.train.precision}",
        "Data": plan["training_problems"] and f"{plan['training_problems']:,} problems",
        "Layout": f"{machines} on {plan['nodes']} node(s): {config.parallel}; samplers: {servers}",
        "Learner": f"{plan['learner_gib_per_gpu']:.1f} GiB a rank in the fullest stage ({parts(plan['learner_gib'])})",
        "Sampler": f"{sum(plan['sampler_gib'].values()):.1f} GiB a rank ({parts(plan['sampler_gib'])})",
        "GPU": plan["gpus"]
        and f"at least {plan['peak_gib_per_gpu']:.1f} GiB, counting what the other role leaves on it",
        "Host": f"{plan['host_gib_per_node']:.0f} GiB a node",
        "Disk": f"{plan['disk_gib']:.0f} GiB; a checkpoint is {plan['checkpoint_gib']:.1f} GiB",
        "Step": f"about {plan['seconds_per_step']:.0f} s ({parts(plan['seconds'])}), with prompts of "
        f"{work.prompt_tokens} tokens, responses of {work.response_tokens} "
        f"and {work.tied:.0%} of groups tied{refills}",
        "Waiting": f"for {plan['rounds']:,} rounds of decoding, and for {plan['publish_gib']:.1f} GiB of weights "
        "to reach a rank",
        "Stock": f"about {plan['stock_seconds_per_step']:.0f} s a step by the same estimate "
        f"({parts(plan['stock_seconds'])})",
        "Lengths": lengths,
        "Run": hours,
    }
    verdict = (
        "It fits." if plan["fits"] else f"It does not fit. {' '.join(plan['problems'])} --gpus N proposes a layout."
    )
    return "\n".join([*(f"{name:9}{text}" for name, text in rows.items() if text), verdict])

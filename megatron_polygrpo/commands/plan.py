"""Say whether a run fits, and estimate its memory, disk and time. Needs only the model's config.json."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from megatron_polygrpo.commands._arguments import add_config
from megatron_polygrpo.commands._planning import ASSUMED, add_layout_options, find_work, with_layout
from megatron_polygrpo.config.cards import GIB
from megatron_polygrpo.config.resolve import replicas
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.models.locate import find_architecture
from megatron_polygrpo.planning.layouts import as_advice, what_would_fit
from megatron_polygrpo.planning.plan import Plan, make_plan
from megatron_polygrpo.planning.timing import Work

PHASES = ("sample", "learn", "publish", "offload")


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_layout_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    from megatron_polygrpo.launch.preflight import check_inputs, machine_problems
    from megatron_polygrpo.launch.slurm import job_script

    config, proposal = with_layout(args)
    work, lengths_from = find_work(config, args)
    arch = find_architecture(config.model)
    count = check_inputs(config)
    plan = make_plan(config, arch, work, count)
    summary = _summary(config, plan)
    summary |= {"proposal": proposal, "training_problems": count, "would_fit": [], "on_this_machine": []}
    if plan.problems and summary["gpus"]:
        summary["would_fit"] = what_would_fit(config, arch, summary["gpus"], work)
    elif not plan.problems:
        as_submitted = make_plan(config, arch)
        job_script([config], [as_submitted], Path(config.run.dir))
        summary["on_this_machine"] = machine_problems(config, Path(config.run.dir), as_submitted.disk)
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
        "Here": plan["on_this_machine"]
        and f"`submit` would refuse on this machine. {' '.join(plan['on_this_machine'])}",
    }
    return "\n".join([*(f"{name:9}{text}" for name, text in rows.items() if text), _verdict(plan)])


def _verdict(plan: dict[str, Any]) -> str:
    if plan["fits"]:
        return "It fits."
    return f"It does not fit. {' '.join(plan['problems'])}{as_advice(plan['would_fit'])}"

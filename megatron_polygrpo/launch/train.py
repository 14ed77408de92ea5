"""Everything around the loop: the checks before it, the processes that run it, and the export after it."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_polygrpo.base.attempt import Attempt, read_attempt
from megatron_polygrpo.base.errors import RunError, Stopped, UserError
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.resolve import check_sglang, count_gpus, resolve_auto
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.processes import last_words
from megatron_polygrpo.distributed.ranks import is_shared, join_ranks
from megatron_polygrpo.distributed.signals import catch_stop_signals
from megatron_polygrpo.evaluation.validation import before_and_after, validation_scores
from megatron_polygrpo.launch.node import Node, find_node, hosting, local_ranks, wait_for_host
from megatron_polygrpo.learner import runtime
from megatron_polygrpo.planning.placement import devices_needed
from megatron_polygrpo.rollout.sglang_install import nvcc_problem
from megatron_polygrpo.rollout.supervisor import ServerSupervisor
from megatron_polygrpo.training.export import export
from megatron_polygrpo.training.inputs import Inputs, prepare_inputs
from megatron_polygrpo.training.run_record import claim, find_model

log = logging.getLogger(__name__)


def launch(config: Config) -> None:
    gpus = count_gpus(config)
    resolve_auto(config, "cuda" if gpus else "cpu")
    check_sglang(config)
    node = find_node(config, gpus)
    if gpus and node.roles.servers and (problem := nvcc_problem()):
        raise UserError(problem)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, torch.get_num_threads() // (gpus or devices_needed(config)))
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    leads = (int(os.environ["RANK"]) if node.under_torchrun else node.index) == 0
    in_job = "POLYGRPO_NODES" in os.environ and not node.under_torchrun
    try:
        with last_words(f"polygrpo: {node} was killed. This is its log.") if in_job else nullcontext():
            (_lead if leads else _follow)(config, node)
    except Exception as error:
        if leads or not is_shared(error):
            raise


def _lead(config: Config, node: Node) -> None:
    folder = Path(config.run.dir)
    run = RunFolder(folder)
    with claim(folder), Attempt(run) as attempt:
        inputs = prepare_inputs(config)
        start = inputs.start
        if not start.finished or read_attempt(run).get("steps", start.steps) != start.steps:
            limits = {"silent_seconds": config.run.stall_seconds, "idle_seconds": config.rollout.stall_seconds}
            attempt.begin("training", from_step=start.done, steps=start.steps, **limits)
        if not start.finished or node.under_torchrun or node.count > 1:  # other processes expect a meeting
            log.info(
                f"Training {config.model.path} from step {start.done} to {start.steps} in {folder}: "
                f"{config.run.device}, {config.train.precision}, {config.parallel}"
                + (f", the {config.rollout.backend} sampler." if config.needs_sampler else ".")
            )
            with ExitStack() as stack:
                if not node.under_torchrun:
                    stack.enter_context(hosting(config, node))
                _train(config, node, inputs)
        if not start.finished:
            attempt.begin("exporting")
            export(run)
    if inputs.validation and validation_scores(run):
        log.info(before_and_after(run))
    log.info(f"The final model is in {run.export}.")


def _follow(config: Config, node: Node) -> None:
    if not any(node.roles):
        return
    if not node.under_torchrun:
        wait_for_host(config, present=True)
    if node.roles.ranks:
        _train(config, node, None)
        return
    catch_stop_signals()
    with ExitStack() as stack, suppress(Stopped):
        _supervise_servers(config, node, stack)
        wait_for_host(config, present=False)


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        remedy = "Lower train.micro_batch_tokens, set train.recompute=true, or see `polygrpo plan --gpus N`."
        raise RunError(f"The learner ran out of GPU memory. {remedy}\n{error}") from None


def _train(config: Config, node: Node, inputs: Inputs | None) -> None:
    with _explaining_lack_of_memory(), ExitStack() as stack:
        if not node.under_torchrun:
            stack.enter_context(local_ranks(config, node))
        runtime.prepare(config.run.device, config.train)
        from megatron_polygrpo.training.loop import train  # imports Megatron, which must wait for `prepare`

        if os.environ.get("LOCAL_RANK", "0") == "0":
            _supervise_servers(config, node, stack)
        join_ranks(config.run.device)
        train(config, inputs, node.address)
        dist.destroy_process_group()


def _supervise_servers(config: Config, node: Node, stack: ExitStack) -> None:
    for replica, first_gpu in node.roles.servers.items():
        stack.enter_context(
            closing(ServerSupervisor(config, find_model(config, weights=False), replica, first_gpu, node.address))
        )

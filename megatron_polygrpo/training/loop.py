"""The training loop. Every learner rank runs it."""

from contextlib import closing
from typing import cast

from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.base.stopwatch import Stopwatch
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.ranks import Ranks
from megatron_polygrpo.distributed.signals import catch_stop_signals, check_stop
from megatron_polygrpo.distributed.watchdog import Watchdog
from megatron_polygrpo.training.checkpoints import Checkpoints
from megatron_polygrpo.training.inputs import Inputs
from megatron_polygrpo.training.metrics_logger import MetricsLogger
from megatron_polygrpo.training.restoring import restore_learner
from megatron_polygrpo.training.resuming import roll_back
from megatron_polygrpo.training.rollout_manager import RolloutManager
from megatron_polygrpo.training.supervised import SupervisedManager


def train(config: Config, inputs: Inputs | None, host: str) -> None:
    """Only rank 0 has `inputs`. `host` is where the samplers can reach it."""
    watch = Stopwatch("sample", "learn", "publish", "evaluate", "checkpoint")
    with closing(Ranks()) as ranks, closing(Watchdog(config, watch)):
        start = ranks.on_rank_0(lambda: cast(Inputs, inputs).start)
        if start.finished:
            return
        manager = SupervisedManager if config.method.is_supervised else RolloutManager
        rollouts = manager(config, inputs, host, ranks, watch)
        state, resumed = restore_learner(config, start, ranks)
        learner = state.learner
        done = resumed["step"]
        ranks.on_rank_0(roll_back, RunFolder(config.run.dir), done)
        logger = ranks.make_on_rank_0(MetricsLogger, config, done, start.steps)
        checkpoints = Checkpoints(state, start, ranks)
        catch_stop_signals()

        def evaluate(step: int, kind: str) -> None:
            if not ranks.on_rank_0(MetricsLogger.has, logger, f"{kind}/"):
                scores = rollouts.evaluate(step, held_out=kind == "validation")
                ranks.on_rank_0(MetricsLogger.amend, logger, scores)

        def evaluate_if_due(step: int) -> None:
            if config.eval.every and step and step % config.eval.every == 0:
                evaluate(step, "eval")
            if config.data.validation and checkpoints.is_due(step):
                evaluate(step, "validation")

        with checkpoints.saving_at_exit():
            rollouts.start(state, done, resumed.get("prompt_source"))
            evaluate_if_due(done)  # makes up for one that was cut short
            watch.lap()
            for step in range(done + 1, start.steps + 1):
                for chunk in rollouts.sample(step):
                    with watch.phase("learn"):
                        learner.accumulate(chunk)
                with watch.phase("learn"):
                    metrics = learner.update(step)
                metrics |= rollouts.sync_weights(step)
                groups, sampling = rollouts.take_groups()
                ranks.on_rank_0(MetricsLogger.log, logger, step, groups, metrics | sampling | watch.lap())
                with watch.phase("checkpoint"):
                    checkpoints.save_if_due(step, rollouts.prompt_state(), finite=not metrics["skipped_updates"])

                rollouts.check()
                ranks.on_rank_0(MetricsLogger.check_progress, logger, step == start.steps)
                if step < start.steps:
                    ranks.each(check_stop)
                evaluate_if_due(step)

"""What MODEL stands for, and the settings under which it is evaluated on this machine."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.errors import RunError, UserError, require
from megatron_polygrpo.base.run_folder import RunFolder, step_name
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.resolve import check_sglang, count_gpus, resolve_auto, starts_servers
from megatron_polygrpo.config.settings import Config, EvalConfig, ModelConfig
from megatron_polygrpo.evaluation.asking import settings_for_evaluating
from megatron_polygrpo.evaluation.folder import (
    FINGERPRINT,
    Row,
    folder_for_sampling,
    folder_in_runs,
    recorded_fingerprint,
)
from megatron_polygrpo.models.exports import is_intact
from megatron_polygrpo.models.locate import Model, locate_model, provenance
from megatron_polygrpo.models.sources import fingerprint, weights_checksum
from megatron_polygrpo.rollout.sglang_install import nvcc_problem
from megatron_polygrpo.rollout.standalone import describe_server

log = logging.getLogger(__name__)


class EvalTarget(NamedTuple):
    """The model that is evaluated, and what tells it from others."""

    model: Model
    context: int  # the most tokens in a prompt and its response
    identity: Row
    step: int | None = None  # of the run that trained it

    def label(self, name: str) -> str:
        return f"{name} at step {self.step}" if self.step else name

    def identity_in(self, folder: Path) -> Row:
        """As an evaluation that was begun there knows this model. Format 1 knew a checkpoint by its fp32 weights."""
        began_with = recorded_fingerprint(folder)
        if began_with and began_with != self.identity.get(FINGERPRINT, began_with) and self.model.is_checkpoint:
            return self.identity | {FINGERPRINT: fingerprint(self.model, as_stored=True)}
        return self.identity


def find_run(name: str) -> Path | None:
    """The run that a folder is, or is a checkpoint or an export of."""
    path = Path(name).expanduser().absolute()
    is_checkpoint = path.parent == RunFolder(path.parent.parent).checkpoint_root
    runs = [path, path.parent.parent if is_checkpoint else path.parent]
    return next((run for run in runs if path.is_dir() and RunFolder(run).is_run), None)


def default_folder(name: str, target: EvalTarget, kind: str, limits: EvalConfig) -> Path:
    """In a run, by step. Results that other weights left under that step are set aside."""
    run = find_run(name)
    if not run or not target.step:
        return folder_in_runs(kind, name, limits)
    own = apply_overrides(Config(), [str(RunFolder(run).config)]).eval
    folder = folder_for_sampling(run / kind / step_name(target.step), limits, own)
    if recorded_fingerprint(folder) not in (None, target.identity_in(folder)[FINGERPRINT]):
        log.warning("%s was of other weights, and is set aside in %s.", folder, RunFolder(run).set_aside([folder]))
    return folder


def run_settings(run: Path | None) -> Config:
    """A run's model is asked as it was trained to be asked, but on whatever GPUs there are here."""
    config = apply_overrides(Config(), [str(RunFolder(run).config)] if run else [])
    config.model = ModelConfig()
    config.rollout.urls = []
    config.run.seed = 0
    if config.run.device != "cpu":
        config.run.device = "auto"
        config.train.precision = "auto"
    config.rollout.replicas = max(1, count_gpus(config) // config.rollout.tp)
    return config


def find_target(name: str, config: Config, overrides: Sequence[str]) -> tuple[EvalTarget, Config]:
    is_server = name.startswith(("http://", "https://"))
    config = settings_for_evaluating(config, overrides, name if is_server else None)
    return (_served(name, config) if is_server else _local(name, config)), config


def _local(name: str, config: Config) -> EvalTarget:
    gpus = count_gpus(config)
    resolve_auto(config, "cuda" if gpus else "cpu")
    check_sglang(config)
    if gpus and starts_servers(config) and (problem := nvcc_problem()):
        raise UserError(problem)
    needed = (config.rollout.replicas or 1) * config.rollout.tp
    require(not gpus or needed <= gpus, f"rollout.replicas x rollout.tp is {needed}, and there are {gpus} GPUs here.")
    model = locate_model(name, config.model.revision)
    identity = {FINGERPRINT: fingerprint(model)}
    if model.is_checkpoint or is_intact(model.folder):
        return EvalTarget(model, model.arch.max_positions, identity, provenance(model.folder).get("step"))
    run = find_run(name)
    require(
        not (run and model.folder in RunFolder(run).exports()),
        f"{model.folder} no longer holds the weights that the run exported. Evaluate one of its checkpoints, or move "
        "the folder out of the run to evaluate it as another model.",
    )
    return EvalTarget(model, model.arch.max_positions, identity | {"The weights' checksum": weights_checksum(model)})


def _served(url: str, config: Config) -> EvalTarget:
    """Prompts travel as token ids, so the server's tokenizer must be here too."""
    try:
        server = describe_server(url)
    except RunError as error:
        hint = "For an OpenAI-compatible endpoint, end the URL in /v1 or set eval.served_model."
        raise RunError(f"{error}\n{hint}") from None
    config.train.precision = "fp32" if server["dtype"] == "float32" else "bf16"
    resolve_auto(config, "cpu")
    served = server["model_path"]
    path = served if Path(served).exists() else config.model.path or served  # a recipe may name another model
    require(
        Path(path).expanduser().exists() or not Path(path).is_absolute(),
        f"{path} is not on this machine. Set model.path to a folder or id with the server's tokenizer.",
    )
    log.info("The server holds %s, and its tokenizer is taken from %s.", served, path)
    model = locate_model(path, config.model.revision)
    identity = {"The server's model": served, "Its weights' version": server["weight_version"]}
    if path == served:
        identity[FINGERPRINT] = fingerprint(model)
    return EvalTarget(model, server["context_length"] or model.arch.max_positions, identity)

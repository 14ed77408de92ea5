"""Where metrics are plotted: TensorBoard, and Weights & Biases if it is asked for."""

import secrets
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.files import read_json, read_json_lines, write_json, write_text
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.settings import nested

OWNER = "owner.json"  # beside the id of the run in Weights & Biases: where that was written


class Sinks:
    """A resumed run goes on in the same plots."""

    def __init__(self, run: RunFolder, settings: dict[str, Any], done: int) -> None:
        self.board = SummaryWriter(str(run.tensorboard), purge_step=done + 1 if done else 0)
        self.wandb = _open_wandb(run, settings) if settings["run.wandb"] else None

    def plot(self, step: int, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            if key != "step":
                self.board.add_scalar(key, value, step)
        self.board.flush()
        if self.wandb:
            self.wandb.log(metrics | {"step": step})

    def close(self) -> None:
        self.board.close()
        if self.wandb:
            self.wandb.finish()


def _open_wandb(run: RunFolder, settings: dict[str, Any]) -> Any:
    import wandb

    run.wandb.mkdir(exist_ok=True)
    path = run.wandb / "id"
    is_new = not (path.exists() and _owns_id(run, path))
    if is_new:
        write_text(path, secrets.token_hex(8))
    write_json(run.wandb / OWNER, _place(path))
    try:
        client = wandb.init(
            project=settings["run.wandb"],
            name=run.path.absolute().name,
            id=path.read_text(),
            dir=run.path,
            resume="allow",
            config=nested(settings),
            settings={"console": "off"},
        )
    except wandb.Error as error:
        raise UserError(f"run.wandb: {error} On a node with no internet, set WANDB_MODE=offline.") from None
    # Its own step may only rise, so it would drop the steps that a resume trains again.
    client.define_metric("*", step_metric="step")
    if is_new:
        for metrics in read_json_lines(run.metrics):
            client.log(metrics)
    return client


def _owns_id(run: RunFolder, path: Path) -> bool:
    """A run that was moved keeps its curves, and a copy must not write to the original's."""
    if (run.wandb / OWNER).exists():
        return bool(read_json(run.wandb / OWNER).items() & _place(path).items())
    history = read_json(run.record).get("history")  # format 2 knew only the folder that the run was last trained in
    return not history or Path(history[0]["settings"]["run.dir"]).resolve() == run.path.resolve()


def _place(path: Path) -> dict[str, Any]:
    """A move keeps a file's inode, and a restore from a backup keeps its path. A copy keeps neither."""
    return {"path": str(path.resolve()), "inode": path.stat().st_ino}

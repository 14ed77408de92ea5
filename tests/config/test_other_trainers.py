import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.cli import main
from megatron_polygrpo.config.other_trainers import EQUIVALENTS, equivalent
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config


@pytest.mark.parametrize(
    ("word", "answer"),
    [
        ("rollout.n=8", "verl's rollout.n, ours is: `method.free` + `method.constrained`"),
        ("+actor_rollout_ref.actor.optim.lr=1e-6", "`train.lr`"),
        ("kl_loss_coef=0", "`method.beta`"),
        ("max_completion_length=9", "TRL's max_completion_length, ours is: `rollout.max_new_tokens`"),
        ("top_p=0.9", "none in training"),
        ("--num_generations=8", "`method.free`"),
        ("--learning-rate", "`train.lr`"),
        ("verl.yaml", "`train.lr`"),
        ("dapo", "Write variants/dapo"),
    ],
)
def test_their_setting_is_answered_with_ours(word, answer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("verl.yaml").write_text("actor_rollout_ref: {actor: {strategy: fsdp, optim: {lr: 1e-6}}}")
    with pytest.raises(SystemExit, match="2"):
        main(["train", "quickstart", word])
    assert answer in capsys.readouterr().err


def test_every_name_gets_its_own_row():
    for row in EQUIVALENTS:
        assert all(row.ours in equivalent(name) for name in f"{row.verl} {row.trl}".split())
    with pytest.raises(UserError, match="Did you mean train.lr"):
        apply_overrides(Config(), ["lr=1"])


def test_trls_names_are_in_its_source():
    trl, transformers = (Path(find_spec(name).origin).parent for name in ("trl", "transformers"))
    files = [trl / "scripts/utils.py", *trl.glob("trainer/[gm]*_config.py"), trl / "trainer/grpo_trainer.py"]
    source = "".join(path.read_text() for path in [*files, transformers / "training_args.py"])
    assert {name for row in EQUIVALENTS for name in row.trl.split()} <= set(re.findall(r"(?m)^ +(\w+): ", source))

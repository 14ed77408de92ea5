import hashlib
import sys

import pytest

from megatron_polygrpo.config.settings import RewardConfig
from megatron_polygrpo.grading.custom import fingerprint
from megatron_polygrpo.grading.custom_fingerprint import format_2_fingerprints
from megatron_polygrpo.grading.rewards import RewardFunction

FILES = {
    "outer.py": "import json, numpy\nfrom scoring import score\n",
    "scoring/__init__.py": "from .rules import score\n",
    "scoring/rules.py": "import shared\ndef score(problem, response):\n    from .deep import late\n    return 1\n",
    "scoring/deep/late.py": "WEIGHT = 1\n",
    "shared.py": "WEIGHT = 1\n",
    "unrelated.py": "WEIGHT = 1\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in ("outer", "scoring", "scoring.rules", "shared"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("entry", ["scoring:score", "outer:score", "outer.py:score"])
def test_every_file_that_a_reward_reaches_counts_and_its_comments_do_not(folder, entry):
    rewards = RewardFunction(RewardConfig(custom=[entry]))
    before = fingerprint(rewards.custom)
    for name in ("scoring/rules.py", "scoring/deep/late.py", "shared.py", "unrelated.py"):
        (folder / name).write_text("# A comment.\n" + FILES[name].replace("1", "(1)"))
        assert fingerprint(rewards.custom) == before
        (folder / name).write_text(FILES[name].replace("1", "0"))
        assert (fingerprint(rewards.custom) == before) == (name == "unrelated.py")
        (folder / name).write_text(FILES[name])


@pytest.mark.parametrize(
    ("code", "unparsed"),
    [
        ("""f"{row['a']!r:>{width}} {{x}}" """, "f'{row['a']!r:>{width}} {{x}}'"),
        ("""f"{ {'a': f"{b['c']}"} }'" """, """f"{ {'a': f'{b['c']}'}}'\""""),
    ],
)
def test_code_is_unparsed_as_python_3_12_1_did(tmp_path, code, unparsed):
    (tmp_path / "r.py").write_text(code)
    stored = hashlib.sha256(repr(("f", unparsed)).encode()).hexdigest()
    assert stored in format_2_fingerprints([f"{tmp_path / 'r.py'}:f"])

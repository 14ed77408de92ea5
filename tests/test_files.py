import os
import shutil

import pytest

from megatron_polygrpo.base.files import staged_folder


def replace(folder, text):
    with staged_folder(folder) as staged:
        (staged / "weights").write_text(text)


@pytest.mark.parametrize("interrupted", range(12))
def test_a_folder_is_synced_then_swapped_and_only_then_is_the_old_one_deleted(tmp_path, monkeypatch, interrupted):
    folder = tmp_path / "model"
    replace(folder, "old")
    calls = []

    def spy(module, name):
        real = getattr(module, name)

        def call(*arguments, **options):
            calls.append(name)
            if len(calls) == interrupted + 1:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, call)

    for module, name in ((os, "fsync"), (os, "rename"), (shutil, "rmtree")):
        spy(module, name)
    try:
        replace(folder, "new")
    except KeyboardInterrupt:
        assert (folder / "weights").read_text() in ("old", "new")
    else:
        assert calls[1:6] == ["fsync", "fsync", "rename", "rename", "fsync"]
    monkeypatch.undo()
    replace(folder, "newer")
    assert [path.name for path in tmp_path.iterdir()] == ["model"] and (folder / "weights").read_text() == "newer"

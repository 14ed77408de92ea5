"""What rows and legends call a run or an evaluation: the user's label, or else a short name."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.errors import require


class Labelled(NamedTuple):
    """A folder, and the user's name for it, if any."""

    folder: Path
    label: str | None = None


def read_labelled(word: str) -> Labelled:
    """FOLDER or LABEL=FOLDER. Either may hold a `=` of its own, so what exists decides."""
    splits = [(word[:place], word[place + 1 :]) for place, sign in enumerate(word) if sign == "="]
    for label, path in [(None, word), *splits]:
        if path and os.path.isdir(folder := Path(os.path.expanduser(path))):  # noqa: PTH111, PTH112 (these never raise)
            require(label is None or bool(label.strip()), f"{word} has an empty label. Write LABEL=FOLDER, or FOLDER.")
            return Labelled(folder, label and " ".join(label.split()))
    require(not splits, f"Neither {word} nor {word.rpartition('=')[2]!r} is a folder.")
    return Labelled(Path(word))


def short_names(labels: Sequence[str | None], choices: Sequence[Sequence[str]]) -> list[str]:
    """Each one's label, or else the first of its choices that is no other's name."""
    given = Counter(filter(None, labels))
    for label, count in given.items():
        require(count == 1, f"The label {label} is given {count} times. Each needs its own.")
    names = [label or theirs[0] for label, theirs in zip(labels, choices, strict=True)]
    for depth in range(1, max(map(len, choices)) + 1):
        counts = Counter(names)
        for place, theirs in enumerate(choices):
            if not labels[place] and counts[names[place]] > 1:
                is_left = depth < len(theirs)
                names[place] = theirs[depth] if is_left else f"{theirs[0]} ({place + 1})"
    return names


def path_names(folder: Path) -> list[str]:
    """Its last part, its last two, and so on. A study's run needs its arm."""
    parts = Path(os.path.abspath(folder)).parts[1:] or ("/",)  # noqa: PTH100 (a link keeps its own name)
    fewest = 2 if parts[-1].startswith("seed-") and len(parts) > 1 else 1
    return ["/".join(parts[-count:]) for count in range(fewest, len(parts) + 1)]

"""The examples of docs/your-own-method.md, as the files that the page tells a user to write."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "your-own-method.md"


def write_examples(folder):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    (folder / "mine.py").write_text("\n\n".join(body for kind, body in blocks if kind == "python"))
    (folder / "mine.yaml").write_text(next(body for kind, body in blocks if kind == "yaml"))
    return folder / "mine.py"

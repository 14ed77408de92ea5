"""Writes the files that are made from others: docs/configuration.md's tables and launch/*.sbatch."""

import json
from pathlib import Path

from megatron_polygrpo.config.other_trainers import EQUIVALENTS
from megatron_polygrpo.config.settings import Config, settings
from megatron_polygrpo.launch.sbatch import BODY

ROOT = Path(__file__).parents[1]
MARK = "<!-- python tools/generate.py writes the rest from config/other_trainers.py and config/settings.py. -->\n"
HEADER = """\
#!/usr/bin/env bash
# To edit by hand; `polygrpo submit` writes the same for you. Take the sizes from `polygrpo plan`.
#   sbatch launch/{name}.sbatch RUN_DIR CONFIG [key=value ...]
#SBATCH --job-name=polygrpo
#SBATCH --time=04:00:00
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
#SBATCH --requeue

run=$1
settings=("${{@:2}}" "run.dir=$run")
polygrpo=({command})
command=(train)
afterwards=()
save_seconds=580

"""
COMMANDS = {
    "train": "polygrpo",
    "train-pyxis": '--container-image="$PWD/polygrpo.sqsh" --container-mounts="$PWD:$PWD" '
    '--container-workdir="$PWD" --container-writable polygrpo',
}


def equivalents_table() -> str:
    def cell(names: str) -> str:
        return ", ".join(f"`{name}`" for name in names.split())

    rows = (f"| {cell(row.verl)} | {cell(row.trl)} | {row.ours} |" for row in EQUIVALENTS)
    return "\n".join(["", "| verl | TRL | Here |", "| --- | --- | --- |", *rows, ""])


def settings_tables() -> str:
    lines = []
    section = ""
    for key, spec, default in settings(Config()):
        if section != (section := key.partition(".")[0]):
            lines += ["", f"### {section}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        shown = "" if default in (None, "", []) else f"`{json.dumps(default)}`"
        choices = "".join(f" One of {', '.join(f'`{c}`' for c in cs)}." for cs in [spec.metadata["choices"]] if cs)
        lines.append(f"| `{key}` | {shown} | {spec.metadata['doc']}{choices} |")
    return "\n".join(lines) + "\n"


def generated() -> dict[Path, str]:
    page = ROOT / "docs" / "configuration.md"
    files = {
        page: page.read_text().partition(MARK)[0] + MARK + equivalents_table() + "\n## Settings\n" + settings_tables()
    }
    for name, command in COMMANDS.items():
        files[ROOT / "launch" / f"{name}.sbatch"] = HEADER.format(name=name, command=command) + BODY.read_text()
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)

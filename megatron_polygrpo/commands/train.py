"""Train on this machine, or as one of torchrun's ranks. The same command resumes."""

import os
import re
import textwrap
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter

from megatron_polygrpo.base.hub import is_on_hub
from megatron_polygrpo.commands._arguments import add_config, read_config
from megatron_polygrpo.config.recipes import recipe_names, summary
from megatron_polygrpo.distributed.environment import learner_environment
from megatron_polygrpo.models.architecture import check_layout
from megatron_polygrpo.models.locate import locate_model

EXAMPLES = """\
examples:
  polygrpo train quickstart
  polygrpo train qwen2.5-1.5b variants/grpo-english data.train=problems.csv run.dir=runs/mine

docs/configuration.md lists every setting."""


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    variants = [name for name in recipe_names() if name.startswith("variants/")]
    recipes = sorted(set(recipe_names()) - set(variants), key=_by_size)
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = "\n\n".join(
        [_listing("recipes, for CONFIG", recipes), _listing("variants, to name after a recipe", variants), EXAMPLES]
    )


def _by_size(name: str) -> tuple[str, float, str]:
    size = re.search(r"-([\d.]+)b", name)
    return (name[: size.start()], float(size[1]), name) if size else ("", 0, name)


def _listing(title: str, names: list[str]) -> str:
    width = max(map(len, names)) + 4
    lines = (
        textwrap.fill(summary(name), 120, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width)
        for name in names
    )
    return "\n".join([f"{title}:", *lines])


def run(args: Namespace) -> None:
    config = read_config(args)
    if not is_on_hub(config.model.path):  # a wrong path or layout is refused before torch loads
        check_layout(config, locate_model(config.model.path).arch)
    os.environ.update(learner_environment(config, os.environ))

    from megatron_polygrpo.launch.train import launch

    launch(config)

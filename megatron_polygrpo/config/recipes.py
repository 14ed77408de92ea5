"""The configs that ship with the package."""

from importlib import resources
from pathlib import Path

RECIPES = Path(str(resources.files("megatron_polygrpo.conf")))


def recipe_names() -> list[str]:
    """A variant's begins with `variants/`."""
    return sorted(str(path.relative_to(RECIPES)).removesuffix(".yaml") for path in RECIPES.rglob("*.yaml"))


def summary(name: str) -> str:
    """The first sentence of a recipe's opening comment."""
    comment = (RECIPES / f"{name}.yaml").read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    words = comment.split()
    ends = (place for place, word in enumerate(words, 1) if word.endswith(".") and word not in ("Dr.", "al."))
    return " ".join(words[: next(ends, None)])

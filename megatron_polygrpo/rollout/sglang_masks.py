"""The logit processor of `method.script_constrained`. It runs inside an SGLang server, which lacks this package."""

import os
import runpy
from functools import cache
from pathlib import Path
from typing import Any

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor


@cache
def _masks() -> Any:
    names = runpy.run_path(str(Path(__file__).parents[1] / "base" / "token_masks.py"))
    return names["TokenMasks"].load(os.environ["POLYGRPO_MASKS"])


class Masked(CustomLogitProcessor):
    """Each request brings the state at its prompt's end. It needs a server that has every earlier token in hand."""

    def __call__(self, logits: Any, custom_param_list: Any = None) -> Any:
        states = []
        for given in custom_param_list:
            request = given["__req__"]
            seen, state = getattr(request, "polygrpo_mask", (0, given["state"]))
            state = _masks().after(state, request.output_ids[seen:])
            request.polygrpo_mask = (len(request.output_ids), state)
            states.append(state)
        _masks().apply(logits, states)
        return logits

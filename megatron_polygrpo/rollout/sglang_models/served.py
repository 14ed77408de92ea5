"""The one model class that a server needs, given to SGLang as an external model. It runs in SGLang's environment.

SGLang's Mistral and Qwen attend to the whole context whatever their config says, so the windows are set here.
"""

import json
import os
from importlib import import_module
from typing import Any

MODULE, CLASS, WINDOWS = json.loads(os.environ["POLYGRPO_MODEL"])
Original: Any = getattr(import_module(f"sglang.srt.models.{MODULE}"), CLASS)


class Windowed(Original):
    """SGLang counts the tokens before the one that attends."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for layer, window in zip(self.model.layers, WINDOWS, strict=True):
            layer.self_attn.attn.sliding_window_size = window - 1 if window else -1

    def get_attention_sliding_window_size(self) -> int:
        return max(filter(None, WINDOWS)) - 1


Windowed.__name__ = CLASS  # SGLang finds a class by the name in config.json
EntryClass = Windowed if any(WINDOWS) and not hasattr(Original, "get_attention_sliding_window_size") else Original

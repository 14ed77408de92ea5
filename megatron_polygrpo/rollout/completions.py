"""Puts a response together from the pieces in which it was sampled."""

import numpy as np

from megatron_polygrpo.base.records import Completion
from megatron_polygrpo.base.stop_strings import StopStrings

NOTHING_YET = Completion(np.zeros(0, np.int32), np.zeros(0, np.float32), truncated=True)


def join(so_far: Completion, piece: Completion, stop_strings: StopStrings) -> Completion:
    """Ends at the first stop string, which may lie across the seam."""
    tokens = np.concatenate([so_far.tokens, piece.tokens])
    logprobs = np.concatenate([so_far.logprobs, piece.logprobs])
    end = stop_strings.end(tokens.tolist(), len(so_far.tokens)) if stop_strings.strings else None
    return Completion(tokens[:end], logprobs[:end], piece.truncated and end is None, so_far.stale)

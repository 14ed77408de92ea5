"""Text at which a base model's response ends, since it writes no token that ends a turn."""

from collections.abc import Callable, Sequence


class StopStrings:
    """Finds the token that completes a stop string. Both samplers ask it, so they end a response at the same one."""

    def __init__(self, strings: Sequence[str] = (), decode: Callable[[list[int]], str] = str) -> None:
        self.strings = tuple(strings)
        self.decode = decode
        # A token is at least a byte. One more, since a tokenizer may drop the space that starts a text.
        self.window = max((len(string.encode()) for string in strings), default=0) + 1

    def end(self, tokens: list[int], checked: int = 0) -> int | None:
        """The response's length if it ends at a stop string. Its first `checked` tokens are known to complete none."""
        if not self.strings or not self._in(tokens[max(0, checked + 1 - self.window) :]):
            return None
        lengths = range(checked + 1, len(tokens) + 1)
        return next((length for length in lengths if self._in(tokens[max(0, length - self.window) : length])), None)

    def _in(self, tokens: list[int]) -> bool:
        text = self.decode(tokens)
        return any(string in text for string in self.strings)


def cut_at_stop(text: str, strings: Sequence[str]) -> str:
    """What comes before the first stop string. The token that completes one may hold more text."""
    return text[: min((text.index(string) for string in strings if string in text), default=len(text))]

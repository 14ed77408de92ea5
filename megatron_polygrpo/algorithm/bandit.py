"""Chooses a group's languages by how well each has done."""

import math
from collections.abc import Sequence

from megatron_polygrpo.base.records import Group

DECAY = 0.9  # a step, since the best language changes as the model learns
PRIOR_RESPONSES = 10  # of advantage 0, so that a few lucky ones move little
TEMPERATURE = 0.25  # in units of advantage


class LanguageBandit:
    """A softmax over each language's recent mean advantage, mixed with a uniform draw."""

    def __init__(self, languages: Sequence[str], floor: float) -> None:
        self.floor = floor
        self.advantages = dict.fromkeys(languages, 0.0)
        self.responses = dict.fromkeys(languages, 0.0)

    def shares(self) -> dict[str, float]:
        """Each language's chance of being drawn first."""
        weights = {
            language: math.exp(total / (self.responses[language] + PRIOR_RESPONSES) / TEMPERATURE)
            for language, total in self.advantages.items()
        }
        scale = (1 - self.floor) / sum(weights.values())
        return {language: self.floor / len(weights) + scale * weight for language, weight in weights.items()}

    def observe(self, groups: Sequence[Group]) -> None:
        for language in self.advantages:
            self.advantages[language] *= DECAY
            self.responses[language] *= DECAY
        for group in groups:
            for response, advantage in zip(group.responses, group.advantages, strict=True):
                if asked := response.prompt.language:
                    self.advantages[asked] += advantage
                    self.responses[asked] += 1

    def state_dict(self) -> dict[str, list[float]]:
        return {language: [total, self.responses[language]] for language, total in self.advantages.items()}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        for language, (total, responses) in state.items():
            self.advantages[language] = total
            self.responses[language] = responses

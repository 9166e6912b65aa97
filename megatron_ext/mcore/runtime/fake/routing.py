"""How many tokens go to each expert. That decides shapes, and on the fake device no router has chosen."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise


@dataclass(frozen=True)
class Routing:
    """Every rank routes alike. The rehearsed one holds the first experts.

    Attributes:
        experts: In a layer.
        local_experts: Those on each rank.
        topk: The experts that each token visits.
        imbalance: This rank's experts get so many times their even share, as far as there are tokens for that.
    """

    experts: int
    local_experts: int
    topk: int
    imbalance: float

    def counts(self, tokens: int, experts: int) -> list[int]:
        """For each of the first so many experts."""
        return [after - before for before, after in pairwise(self.total(tokens, each) for each in range(experts + 1))]

    def total(self, tokens: int, experts: int) -> int:
        """For the first so many experts together."""
        local = self.local_experts
        visits = tokens * self.topk
        if local == self.experts:
            return visits * experts // local
        own = min(Fraction(self.imbalance) * visits * local / self.experts, Fraction(tokens * min(local, self.topk)))
        if experts <= local:
            return int(own * experts / local)
        return int(own + (visits - own) * Fraction(experts - local, self.experts - local))

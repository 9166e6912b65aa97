"""Dealing positions out to sources in fixed proportions, without a table.

Each node of a Huffman tree over the weights splits its positions between its children by exact integer rounding, which
is off by at most half a sample. Weights at least follow the Fibonacci numbers on the way up such a tree, so these
errors add up to less than 1.7 samples for any source.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from megatron_ext.corpus.pair import Ints

_MOST = 2**52


def whole_weights(weights: Sequence[Fraction]) -> list[int]:
    """The smallest whole numbers in the same proportions; rounded only if they would sum past 2^52."""
    scale = math.lcm(*(weight.denominator for weight in weights))
    numbers = [weight.numerator * (scale // weight.denominator) for weight in weights]
    divisor = math.gcd(*numbers)
    if (total := sum(numbers)) // divisor <= _MOST:
        return [number // divisor for number in numbers]
    return whole_weights([Fraction(max(n * (_MOST // 2) // total, min(n, 1))) for n in numbers])


class Mixture:
    def __init__(self, weights: Sequence[int]) -> None:
        self.leaves = len(weights)
        self.weights = list(weights)
        self.children = [(0, 0)] * self.leaves
        heap = sorted((weight, node) for node, weight in enumerate(weights) if weight)
        while len(heap) > 1:
            (left_weight, left), (right_weight, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (left_weight + right_weight, len(self.weights)))
            self.weights.append(left_weight + right_weight)
            self.children.append((left, right))
        self.root = heap[0][1]
        self._weights, self._children = np.array(self.weights), np.array(self.children)

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` positions go to each source."""
        counts = [0] * len(self.weights)
        counts[self.root] = total
        for node in range(len(self.weights) - 1, self.leaves - 1, -1):
            (left, right), weight = self.children[node], self.weights[node]
            counts[left] = (counts[node] * self.weights[left] + weight // 2) // weight
            counts[right] = counts[node] - counts[left]
        return counts[: self.leaves]

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Each position's source, and how many positions went to that source before it."""
        nodes, positions = np.full(len(positions), self.root), positions.copy()
        while len(active := np.flatnonzero(nodes >= self.leaves)):
            left, right = self._children[nodes[active]].T
            part, weight, here = self._weights[left], self._weights[nodes[active]], positions[active]
            periods, rest = np.divmod(here, weight)
            # rest * part needs 104 bits. A float comes within 2 of the quotient, and then the remainder is small
            # enough for wrapping 64-bit arithmetic to give it exactly.
            guess = (rest * (part / weight)).astype(np.int64)
            correction, remainder = np.divmod(rest * part + weight // 2 - guess * weight, weight)
            before = periods * part + guess + correction
            goes_left = remainder + part >= weight
            nodes[active] = np.where(goes_left, left, right)
            positions[active] = np.where(goes_left, before, here - before)
        return nodes, positions

    def position(self, source: int, index: int) -> int:
        """The inverse of `locate`."""
        node = source
        for parent in range(self.leaves, len(self.weights)):
            if node in self.children[parent]:
                weight, part = self.weights[parent], self.weights[node]
                rounding = weight // 2 if node == self.children[parent][0] else weight - 1 - weight // 2
                index, node = ((index + 1) * weight - rounding - 1) // part, parent
        return index

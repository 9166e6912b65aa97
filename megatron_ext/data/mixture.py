"""Dealing positions out to sources in fixed proportions, without a table. This arithmetic is a stored format.

The sources are the leaves of a Huffman tree over their weights. Each inner node splits its positions between its two
children: of its first n, the left child gets n x left weight / node weight, rounded to the nearest whole number.

That rounding is off by at most half a sample. Weights at least follow the Fibonacci numbers on the way up such a tree,
so these errors add up to less than 1.7 samples for any source.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.pair import Ints

_LARGEST_TOTAL = 2**52  # of the whole weights; `_split` relies on it


def whole_weights(weights: Sequence[Fraction]) -> list[int]:
    """The smallest whole numbers in the same proportions. They are rounded only if they would sum past 2^52."""
    scale = math.lcm(*(weight.denominator for weight in weights))
    numbers = [weight.numerator * (scale // weight.denominator) for weight in weights]
    divisor = math.gcd(*numbers)
    total = sum(numbers)
    if total // divisor <= _LARGEST_TOTAL:
        return [number // divisor for number in numbers]
    rounded = []
    for number in numbers:
        least = min(number, 1)  # a positive weight stays positive
        rounded.append(Fraction(max(number * (_LARGEST_TOTAL // 2) // total, least)))
    return whole_weights(rounded)


class Mixture:
    """The tree for one set of whole weights. Node n is source n; inner nodes follow, each after its children."""

    def __init__(self, weights: Sequence[int]) -> None:
        self._source_count = len(weights)
        self._weights = list(weights)
        self._children = [(0, 0)] * self._source_count  # leaves have none
        heap = sorted((weight, node) for node, weight in enumerate(weights) if weight)
        while len(heap) > 1:
            left_weight, left = heapq.heappop(heap)
            right_weight, right = heapq.heappop(heap)
            heapq.heappush(heap, (left_weight + right_weight, len(self._weights)))
            self._weights.append(left_weight + right_weight)
            self._children.append((left, right))
        _, self._root = heap[0]
        self._inner_nodes = range(self._source_count, len(self._weights))
        self._weight_array = np.array(self._weights)
        self._children_array = np.array(self._children)

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` positions go to each source."""
        counts = [0] * len(self._weights)
        counts[self._root] = total
        for node in reversed(self._inner_nodes):
            left, right = self._children[node]
            weight = self._weights[node]
            counts[left] = (counts[node] * self._weights[left] + weight // 2) // weight
            counts[right] = counts[node] - counts[left]
        return counts[: self._source_count]

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Each position's source, and how many positions went to that source before it."""
        nodes = np.full(len(positions), self._root)
        indices = positions.copy()  # of each position, among those of its node
        while True:
            descending = np.flatnonzero(nodes >= self._source_count)
            if not len(descending):
                return nodes, indices
            parents = nodes[descending]
            index = indices[descending]
            left, right = self._children_array[parents].T
            went_left, goes_left = _split(index, self._weight_array[left], self._weight_array[parents])
            nodes[descending] = np.where(goes_left, left, right)
            indices[descending] = np.where(goes_left, went_left, index - went_left)

    def position(self, source: int, index: int) -> int:
        """The inverse of `locate`: the position at which a source gives its sample number `index`."""
        node = source
        for parent in self._inner_nodes:
            if node not in self._children[parent]:
                continue
            weight = self._weights[parent]
            rounding = weight // 2
            if node == self._children[parent][1]:
                rounding = weight - 1 - rounding  # the right child gets what the left one leaves
            index = ((index + 1) * weight - rounding - 1) // self._weights[node]
            node = parent
        return index


def _split(index: Ints, left_weight: Ints, weight: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """How many of a node's positions before `index` went to its left child, and whether this one does."""
    periods, rest = np.divmod(index, weight)
    # rest * left_weight needs 104 bits. A float comes within 2 of the quotient, and then the remainder is small
    # enough for wrapping 64-bit arithmetic to give it exactly.
    guess = (rest * (left_weight / weight)).astype(np.int64)
    correction, remainder = np.divmod(rest * left_weight + weight // 2 - guess * weight, weight)
    return periods * left_weight + guess + correction, remainder + left_weight >= weight

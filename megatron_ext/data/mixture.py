"""Dealing positions out to sources in fixed proportions, without a table. This arithmetic is a stored format.

The sources are the leaves of a Huffman tree over their weights. Each inner node splits its positions between its two
children: of its first n, the left child gets n x left weight / node weight, rounded to the nearest whole number.

That rounding is off by at most half a sample. Weights at least follow the Fibonacci numbers on the way up such a tree,
so these errors add up to less than 1.7 samples for any source.

Such a pattern repeats, so a rank that takes every other position may get one source for ever. `ShuffledMixture` gives
each of the left child's samples a stretch of the node's positions, and a keyed place in it. That doubles the bound.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.pair import Ints
from megatron_ext.data.permutation import Words, mix
from megatron_ext.units import divide_up

_LARGEST_TOTAL = 2**52  # of the whole weights; `_scaled` relies on it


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
            counts[left] = self._went_left(node, counts[node])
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
            went_left, goes_left = self._split(parents, index)
            nodes[descending] = np.where(goes_left, left, right)
            indices[descending] = np.where(goes_left, went_left, index - went_left)

    def position(self, source: int, index: int) -> int:
        """The inverse of `locate`: the position at which a source gives its sample number `index`."""
        node = source
        for parent in self._inner_nodes:
            if node not in self._children[parent]:
                continue
            index = self._index_in_parent(parent, node, index)
            node = parent
        return index

    def _went_left(self, node: int, total: int) -> int:
        """Of a node's first `total` positions."""
        weight = self._weights[node]
        return (total * self._weights[self._children[node][0]] + weight // 2) // weight

    def _split(self, nodes: Ints, index: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """How many of a node's positions before `index` went to its left child, and whether this one does."""
        weight = self._weight_array[nodes]
        left_weight = self._weight_array[self._children_array[nodes, 0]]
        went_left, remainder = _scaled(index, left_weight, weight, weight // 2)
        return went_left, remainder + left_weight >= weight

    def _index_in_parent(self, parent: int, child: int, index: int) -> int:
        weight = self._weights[parent]
        rounding = weight // 2
        if child == self._children[parent][1]:
            rounding = weight - 1 - rounding  # the right child gets what the left one leaves
        return ((index + 1) * weight - rounding - 1) // self._weights[child]


class ShuffledMixture(Mixture):
    """The same tree, with no pattern in its splits."""

    def _went_left(self, node: int, total: int) -> int:
        weight = self._weights[node]
        left_weight = self._weights[self._children[node][0]]
        stretch = total * left_weight // weight
        first, stop = (divide_up(each * weight, left_weight) for each in (stretch, stretch + 1))
        return stretch + (first + self._hash(node, stretch) % (stop - first) < total)

    def _split(self, nodes: Ints, index: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        weight = self._weight_array[nodes]
        left_weight = self._weight_array[self._children_array[nodes, 0]]
        stretch, remainder = _scaled(index, left_weight, weight, 0)
        place = remainder // left_weight
        size = place + (weight - remainder + left_weight - 1) // left_weight
        hashed = self._hash(nodes.view(np.uint64), stretch.view(np.uint64))
        chosen = (hashed % size.view(np.uint64)).view(np.int64)
        return stretch + (chosen < place), chosen == place

    def _index_in_parent(self, parent: int, child: int, index: int) -> int:
        def given_to_child(total: int) -> int:
            left = self._went_left(parent, total)
            return left if child == self._children[parent][0] else total - left

        beyond = divide_up((index + 2) * self._weights[parent], self._weights[child])
        return bisect_right(range(beyond + 1), index, key=given_to_child) - 1

    def _hash(self, node: Words, stretch: Words) -> Words:
        """A source without weight does not change it, though it moves the numbers of the inner nodes."""
        number: Words = node - (self._source_count - 1)
        mixed: Words = mix(number) ^ stretch
        return mix(mixed)


def _scaled(index: Ints, factor: Ints, divisor: Ints, addend: Ints | int) -> tuple[Ints, Ints]:
    """divmod(index x factor + addend, divisor), for a factor and an addend below the divisor."""
    periods, rest = np.divmod(index, divisor)
    # rest * factor needs 104 bits. A float comes within 2 of the quotient, and then the remainder is small
    # enough for wrapping 64-bit arithmetic to give it exactly.
    guess = (rest * (factor / divisor)).astype(np.int64)
    correction, remainder = np.divmod(rest * factor + addend - guess * divisor, divisor)
    return periods * factor + guess + correction, remainder

import numpy as np
import pytest

from megatron_ext.data.permutation import derive, mix, permute


def chi_square_is_ordinary(counts):
    """Within five standard deviations of what uniform draws give, on either side."""
    expected, freedom = counts.mean(), counts.size - 1
    return abs(((counts - expected) ** 2 / expected).sum() - freedom) < 5 * (2 * freedom) ** 0.5


def test_the_mixer_is_splitmix64():
    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF == mix(np.array([0x9E3779B97F4A7C15], np.uint64))[0]


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1024, 1025, 2049, 4096, 70_001])
def test_it_is_a_bijection_whatever_the_size_of_a_lookup(size):
    order = permute(np.arange(size), size, derive(size))
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(permute(order, size, derive(size), inverse=True), np.arange(size))
    assert np.array_equal(permute(np.arange(size)[-5:], size, derive(size)), order[-5:])


@pytest.mark.parametrize("size", [2**32 + 7, 2**62 + 1])
def test_huge_ranges(size):
    values = np.random.default_rng(0).integers(size, size=500)
    order = permute(values, size, 1)
    assert order.min() >= 0 and size // 2 < order.max() < size
    assert np.array_equal(permute(order, size, 1, inverse=True), values)
    assert order[:9].tolist() == permute(values[:9], size, 1).tolist()


@pytest.mark.parametrize("size", [5, 1025, 3000, 10**6])
def test_over_many_keys_pairs_land_as_in_a_true_shuffle(size):
    pairs = np.array([permute(np.arange(2), size, derive(7, epoch)) for epoch in range(4000)])
    bins = min(size, 25)
    assert chi_square_is_ordinary(np.bincount(pairs[:, 0] * bins // size))
    assert chi_square_is_ordinary(np.bincount(((pairs[:, 1] - pairs[:, 0]) % size - 1) * (bins - 1) // (size - 1)))


def test_low_bits_and_neighbours_are_mixed():
    places = np.arange(100_000)
    order = permute(places, 10**7, derive(3))
    assert chi_square_is_ordinary(np.bincount(places % 16 * 16 + order % 16))
    assert chi_square_is_ordinary(np.bincount(order[:-1] % 16 * 16 + order[1:] % 16))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.015


def test_seed_and_epoch_are_hashed_not_added():
    assert len({derive(seed, epoch) for seed in range(50) for epoch in range(50)}) == 2500

"""Finding the binary descriptors that are close to others, among millions.

Descriptors are sorted several times, by their bits in different orders: close ones are then neighbours at least once.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Ints
from wsi_ipf.workflow.near_duplicates.keypoints import DESCRIPTOR_BITS

Descriptors = NDArray[np.uint64]
Keys = NDArray[np.uint32]

SORT_ORDERS = 24
KEY_BITS = 32
KEY_STRIDE = 8  # only one sorted key in so many is kept, as all would double the memory; a power of two
NEIGHBOUR_OFFSETS = np.arange(-3, 4)
MAX_HAMMING_DISTANCE = 14


class SortOrder:
    """The order of descriptors by a key, which is made of half their bits.

    Args:
        descriptors: What to sort.
        seed: It chooses the key's bits.

    Attributes:
        indices: The descriptors' indices, in this order.
    """

    def __init__(self, descriptors: Descriptors, seed: int) -> None:
        self._descriptors = descriptors
        bit_values = np.zeros(DESCRIPTOR_BITS, np.uint32)
        key_bits = np.random.default_rng(seed).permutation(DESCRIPTOR_BITS)[:KEY_BITS]
        bit_values[key_bits] = 2 ** np.arange(KEY_BITS, dtype=np.uint32)[::-1]
        bits_of_byte = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
        self._key_parts = bit_values.reshape(-1, 8) @ bits_of_byte.T  # by a byte's place, and by its value

        # Sorting a key and its index as one number is fast, and leaves no tie.
        packed = self._keys(descriptors).astype(np.uint64) << 32 | np.arange(len(descriptors), dtype=np.uint64)
        packed.sort()
        self.indices = packed.astype(np.uint32)
        self._sparse_keys = (packed[KEY_STRIDE - 1 :: KEY_STRIDE] >> 32).astype(np.uint32)

    def positions_of(self, queries: Descriptors) -> Ints:
        """Return where each query would stand in this order: before the descriptors whose key is its own."""
        keys = self._keys(queries)
        positions = KEY_STRIDE * np.searchsorted(self._sparse_keys, keys)
        step = KEY_STRIDE // 2
        while step:  # bisect the keys that were not kept
            probed = self._descriptors[self.indices.take(positions + step - 1, mode="clip")]
            positions += step * (self._keys(probed) < keys)
            step //= 2
        return np.minimum(positions, len(self.indices))

    def _keys(self, descriptors: Descriptors) -> Keys:
        keys = np.zeros(len(descriptors), np.uint32)
        for key_part, values in zip(self._key_parts, descriptors.view(np.uint8).reshape(-1, 8).T, strict=True):
            keys |= key_part.take(values)
        return keys


class DescriptorIndex:
    """A search index over descriptors. A search returns two arrays of indices, with an element for each close pair."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._orders = [SortOrder(descriptors, seed) for seed in range(SORT_ORDERS)] if len(descriptors) else []

    def match(self, queries: Descriptors) -> tuple[Ints, Ints]:
        """Return the indices of queries, and of the descriptors that are close to them."""
        indices = np.arange(len(queries))
        return self._distinct_pairs(
            self._close_neighbours(order, order.positions_of(queries), queries, indices) for order in self._orders
        )

    def match_own(self, block: range) -> tuple[Ints, Ints]:
        """Return the indices of a block of the index's own descriptors, and of those that are close to them."""
        pair_ids = []
        for order in self._orders:  # among equal keys, each takes its own position
            positions = np.flatnonzero((order.indices >= block.start) & (order.indices < block.stop))
            indices = order.indices[positions].astype(np.int64)
            pair_ids.append(self._close_neighbours(order, positions, self._descriptors[indices], indices))
        return self._distinct_pairs(pair_ids)

    def _close_neighbours(self, order: SortOrder, positions: Ints, queries: Descriptors, query_indices: Ints) -> Ints:
        """Return one number for each pair of a query and a close descriptor that stands near its position."""
        neighbours = order.indices.take(positions[:, None] + NEIGHBOUR_OFFSETS, mode="clip")
        distances = np.bitwise_count(self._descriptors.take(neighbours) ^ queries[:, None])
        close = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
        return query_indices[close // len(NEIGHBOUR_OFFSETS)] * len(self._descriptors) + neighbours.take(close)

    def _distinct_pairs(self, pair_ids: Iterable[Ints]) -> tuple[Ints, Ints]:
        ordered = np.concatenate([np.empty(0, np.int64), *pair_ids])
        ordered.sort()
        return np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], max(1, len(self._descriptors)))

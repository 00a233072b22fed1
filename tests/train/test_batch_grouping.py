"""`noun_group_size`, which builds batches from sentences that share a noun."""

import numpy as np
import pytest

from svcr.train.dataset import group_rows


@pytest.mark.parametrize(("row_count", "group_size"), [(1000, 16), (1003, 4), (5, 16)])
def test_grouping_keeps_every_row_and_mixes_keys_only_at_their_boundaries(row_count, group_size):
    rng, key_count = np.random.default_rng(0), 5
    rows, key_by_row = rng.permutation(row_count), rng.integers(key_count, size=row_count)
    grouped_rows = group_rows(rows, key_by_row[rows], group_size, rng)
    assert sorted(grouped_rows) == list(range(row_count))

    group_keys = key_by_row[grouped_rows[: row_count // group_size * group_size]].reshape(-1, group_size)
    assert sum(len(set(keys)) > 1 for keys in group_keys) < key_count


def test_groups_are_shuffled():
    keys = np.arange(1000) % 5
    first_keys = keys[group_rows(np.arange(1000), keys, 10, np.random.default_rng(0))[::10]]
    assert len(set(first_keys[:20])) == 5

from itertools import product

import numpy as np
import pytest

from tqasync._wire import TaskConfig
from tqasync.samplers._packing import pack


@pytest.mark.parametrize("tail", ["keep", "pad"])
@pytest.mark.parametrize(("batch", "micro"), [(1, None), (4, None), (4, 1), (4, 2), (6, 3)])
def test_any_tail_gives_every_rank_equally_many_micro_batches_and_none_empty(tail, batch, micro):
    for dp_size, rows in product(range(1, 5), range(1, 25)):
        config = TaskConfig(("x",), batch, micro, ranked=True, dp_size=dp_size, tail=tail)
        if rows > config.step_size:
            continue
        order, padding, shares = pack(rows, config, None, None)
        ids, sizes = np.arange(rows)[order], np.array(shares)
        assert np.delete(ids, padding).tolist() == list(range(rows))
        assert set(ids) == set(range(rows))
        assert (len(sizes), sizes.sum()) == (dp_size, len(ids))
        assert 1 <= sizes.min() <= sizes.max() <= (micro or batch)
        if tail == "pad":
            assert len(ids) == config.step_size
        else:  # a repeat stands alone, in a micro-batch that would be empty
            assert (np.repeat(sizes, sizes.ravel())[padding] == 1).all()

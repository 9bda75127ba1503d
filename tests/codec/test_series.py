"""A pandas Series is a column."""

import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import TensorDict

import tqasync
from tests.values import assert_same, jagged, objects

RAGGED = jagged([torch.tensor([1]), torch.tensor([2, 3])])


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pd.Series([1, 2], index=[9, 0]), torch.tensor([1, 2])),
        (pd.Series([0.1, np.nan])[::-1], torch.tensor([np.nan, 0.1], dtype=torch.float64)),
        (pd.Series([0.1], dtype="Float64"), torch.tensor([0.1], dtype=torch.float64)),
        (pd.Series([2**60 + 1], dtype="int64[pyarrow]"), torch.tensor([2**60 + 1])),
        (pd.Series([2**60 + 1, None], dtype="Int64"), objects([2**60 + 1, None])),
        (pd.Series([True, None], dtype="boolean"), objects([True, None])),
        (pd.Series([0.1, 2], dtype=object), objects([0.1, 2])),
        (pd.Series(["a", None, np.nan]), objects(["a", None, None])),
        (pd.Series(["a", None], dtype="category"), objects(["a", None])),
        (pd.Series([[1], [2, 3]]), RAGGED),
        (pd.Series([np.array([1]), np.array([2, 3])]), RAGGED),
        (pd.Series([{"a": 1}, None]), objects([{"a": 1}, None])),
        (pd.RangeIndex(2), torch.tensor([0, 1])),
        (pd.Index(["a", "b"]), objects(["a", "b"])),
        (pd.array(["a", None], dtype="string"), objects(["a", None])),
    ],
)
async def test_a_series_gives_its_values_by_position(tq, series, expected):
    assert_same((await tq.get(await tq.put("p", {"x": series}))).get("x"), expected)


async def test_a_series_in_a_tensordict_is_one_value_for_each_row(tq):
    data = TensorDict(n=pd.Series([1, 2]), word=pd.Series(["a", None]), batch_size=2)
    batch = await tq.get(await tq.put("p", data))
    assert (batch["n"].tolist(), list(batch["word"])) == ([1, 2], ["a", None])


async def test_a_nullable_series_may_bring_its_first_missing_value_later(tq):
    for values in ([1], [None]):
        await tq.put("p", {"x": pd.Series(values, dtype="Int64")})
    assert_same((await tq.get(await tq.find("p"))).get("x"), objects([1, None]))


async def test_series_whose_labels_are_in_two_orders_are_refused_with_advice_that_works(tq):
    prompt = pd.Series([1, 2])
    reward = prompt.sort_values(ascending=False)
    with pytest.raises(tqasync.SchemaError, match=r"reindex_like.*reset_index\(drop=True\)"):
        await tq.put("p", {"prompt": prompt, "reward": reward})
    advised = {"label": reward.reindex_like(prompt), "position": reward.reset_index(drop=True)}
    batch = await tq.get(await tq.put("p", {"prompt": prompt, **advised}))
    assert (batch["label"].tolist(), batch["position"].tolist()) == ([1, 2], [2, 1])

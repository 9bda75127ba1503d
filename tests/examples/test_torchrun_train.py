import pytest

pytestmark = pytest.mark.example


def test_two_ranks_fit_the_line_on_every_row(torchrun):
    assert torchrun("torchrun_train.py")[-1] == "fitted y = 3.00 x + 1.00 on 1001 rows"

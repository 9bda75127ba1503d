import pytest

pytestmark = [pytest.mark.example, pytest.mark.timeout(300)]


def test_two_workers_fit_the_line_on_every_row_of_three_epochs(ray_cluster, examples, tmp_path):
    # On a busy machine, Ray Train would otherwise give up on its workers and start them again.
    timeouts = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300"}
    lines = ray_cluster.run(examples / "ray_train.py", cwd=tmp_path, **timeouts).splitlines()
    assert "fitted y = 3.00 x + 1.00 on 1203 rows" in lines
    assert "off by at most 0.00 on 50 other rows" in lines

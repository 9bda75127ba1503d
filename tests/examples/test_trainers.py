"""Lightning and Accelerate keep a loader's state, and a killed run ends as an unbroken one does."""

import pytest

pytestmark = pytest.mark.example


# An epoch has 8 steps, of which the last is short.
SAVED_AT = {
    "the middle of an epoch": "--save-every 5 --kill-at 12",
    "the step before an epoch's last": "--save-every 7 --kill-at 9",
    "an epoch's last step": "--save-every 8 --kill-at 17",
}
AT_EPOCH_END = "--kill-at 11"


@pytest.mark.parametrize(
    ("example", "crashes", "two_ranks"),
    [
        ("lightning_train.py", [*SAVED_AT.values(), AT_EPOCH_END], "--devices 2"),
        ("accelerate_train.py", [*SAVED_AT.values()][::2], ""),
    ],
    ids=["lightning", "accelerate"],
)
def test_a_killed_run_resumes_to_the_same_weights(rerun, example, crashes, two_ranks):
    runs = ["1 unbroken"]
    for folder, crash in enumerate(crashes):
        # Had it started afresh, it would meet step 0 and be killed.
        resume = f"1 {folder} --kill-at 0" if folder else f"2 {folder} --kill-at 0 {two_ranks}"
        runs += [f"1 {folder} {crash}", resume]
    lines = rerun(example, *runs)
    fitted, *others = [line for line in lines if line.startswith(("fitted", "exit"))]
    assert fitted == "fitted y = 2.6177037667 x + 0.9930486799 in 24 steps"
    on_one, on_two = ["exit -9", fitted, "exit 0"], ["exit -9", fitted, "exit 0 0"]
    assert others == ["exit 0", *on_two, *on_one * (len(crashes) - 1)]


def test_a_run_killed_on_4_ranks_resumes_on_2_with_the_same_rows_in_each_step(rerun):
    lines = rerun("resume_train.py", "4 a", "4 b --kill-at 7", "2 b")
    unbroken, killed, resumed = lines[:14], lines[14:22], lines[22:]
    rows = [row for line in unbroken[:12] for row in line.split()[3:]]
    assert sorted(map(int, rows)) == list(range(90))
    assert unbroken[12].startswith("fitted y = 2.")
    assert killed == [*unbroken[:7], "exit -9 -9 -9 -9"]
    assert resumed == [*unbroken[5:13], "exit 0 0"]

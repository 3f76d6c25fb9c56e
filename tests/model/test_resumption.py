"""Which lines of an output show that a run did only the rest of an earlier one's work."""

import pytest

from slurmkit.model.advice import REMARKS
from slurmkit.model.resumption import find_resumption

RESUMED = [
    "Resuming from checkpoint ckpt/epoch_90.pt",
    "[2026-01-01 10:00:00] INFO RESUMED at step 9000",
    "resume training from epoch 12",
    "=> loaded checkpoint 'last.pth' (epoch 88)",
    "Restoring states from the checkpoint path at last.ckpt",
    "Checkpoint loaded",
    "Reading checkpoint file state.cpt",
    "Reading restart file ...",
    "Restarting from step 500",
    "Restarting the simulation",
    "restarting...",
    "Continuing training from global step 500",
    "Skipping sample 3: output already exists",
    "out/3.csv exists, skipping",
    "stage 1 is already done",
    "slurmkit: skipping 3 of 10 lines, which have succeeded before",
    "make: Nothing to be done for 'all'.",
    "make[1]: 'a.csv' is up to date.",
    "[a1/b2] process > align (3) [100%] 3 of 3, cached: 2",
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO JOB REQUEUE ***",
]
FRESH = [
    "Namespace(resume=False, resume_from=None, checkpoint='ckpt', restart=0)",
    "No checkpoint found, starting from scratch",
    "Checkpoint last.pt not found",
    "Not resuming, as the directory is empty",
    "Resuming from epoch 0",
    "Saving checkpoint to last.ckpt",
    "Writing restart file",
    "The run can be resumed with --resume",
    "Loading checkpoint shards: 100%",
    "Requirement already satisfied: numpy",
    "Using cached numpy-2.0.whl",
    "Your branch is up to date with 'origin/main'.",
    "Skipping the header",
    "10 completed, 0 skipped",
    *(f"slurmkit: {remark}" for remark in REMARKS.values()),  # which `usage` finds in the output too
]


@pytest.mark.parametrize("line", RESUMED)
def test_a_line_that_shows_earlier_work_is_quoted(line):
    assert find_resumption(f"start\n 10%\r{line}\r\ndone".encode()) == line


@pytest.mark.parametrize("line", FRESH)
def test_a_line_that_only_has_such_words_withholds_no_advice(line):
    assert find_resumption(f"start\n{line}\ndone".encode()) is None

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
    "Resume checkpoint /x/checkpoint.pth",
    "Auto resume checkpoint: out/checkpoint-3.pth",
    "Resuming from checkpoint, optimizer state not found",
    "Loading model, optimizer and scheduler from last.ckpt",
    "Resumed at step 40; no optimizer state found",
    "Checkpoint (epoch 3, step 40) loaded",
    "Loaded snapshot at epoch 40",
    "Restart from step 5000",
    "Starting from epoch 41",
    "Job is being restarted",
    "Recovering from previous run",
    "Picking up where we left off",
    "sample1: output exists, skip",
    "SKIP sample3 (done)",
    "Skipping step 3 (output found)",
    "Skipping sample7: output is up-to-date",
    "Output file already exists, not overwriting",
    "Reusing existing results in out/",
    "Using an existing study with name 'x' instead of creating a new one.",
    "skipped target data",
    "ninja: no work to do.",
    "the WAVECAR file was read successfully",
    "Starting wfcs from file",
    "RESTART INFORMATION",
    "*                RESTART INFORMATION                *",
    "Found 812 finished samples",
    "INFO: found 1,024 completed tasks in out/",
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
    "Starting from epoch 1",
    "Found new best model, saving checkpoint",
    "Read 5000 samples; checkpoint every 100 steps",
    "checkpoint: None, data loaded",
    "Could not load checkpoint last.pt",
    "Loading pretrained weights from sam.ckpt",
    "Finished: 100 processed, 0 skipped, all done",
    "Directory out already exists, skipping creation",
    "Skipping plots: matplotlib not found",
    "No GPU found, skipping the test",
    "Skipping the test, no GPU found",
    "Namespace(skip=False, cached=True)",
    "Step failed, continuing anyway at t=3",
    "To resume from this point, use --resume",
    "GMRES restarted at iteration 30",
    "Restarting Lanczos from a new vector",
    "Writing restart information",
    "Found 0 finished samples",
    "Found 812 samples",
    "Found 812 unfinished samples",
    *(f"slurmkit: {remark}" for remark in REMARKS.values()),  # which `usage` finds in the output too
]


@pytest.mark.parametrize("line", RESUMED)
def test_a_line_that_shows_earlier_work_is_quoted(line):
    assert find_resumption(f"start\n 10%\r{line}\r\ndone".encode()) == line


@pytest.mark.parametrize("line", FRESH)
def test_a_line_that_only_has_such_words_withholds_no_advice(line):
    assert find_resumption(f"start\n{line}\ndone".encode()) is None

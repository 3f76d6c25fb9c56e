"""Why a job was requeued: from events, to attempts, to verdicts."""

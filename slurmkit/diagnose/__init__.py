"""Why a job hangs or was requeued."""

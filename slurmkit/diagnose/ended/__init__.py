"""Why a job ended. Each source fills in part of an Ending, and `judge` reads only that."""

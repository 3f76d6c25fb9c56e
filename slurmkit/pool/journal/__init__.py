"""`Executor(journal=PATH)`: keeping each result, and reusing it only if it would be the same."""

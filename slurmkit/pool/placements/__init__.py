"""Where workers run, and when they start and end: on this machine, in steps, or in jobs of their own."""

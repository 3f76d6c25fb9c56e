"""Faults in job scripts, found before they wait in the queue."""

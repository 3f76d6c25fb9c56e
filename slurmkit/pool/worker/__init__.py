"""What runs in a process that runs tasks."""

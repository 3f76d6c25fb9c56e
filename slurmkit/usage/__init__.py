"""What jobs use: right now on their nodes, and in all."""

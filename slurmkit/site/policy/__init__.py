"""What `slurmkit policy` does with the filter: preview, install, check and uninstall."""

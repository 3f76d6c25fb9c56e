"""The driver's side of large arguments: cutting them out of pickles, knowing them again, and who has a copy."""

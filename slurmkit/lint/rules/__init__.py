"""lint's rules. Each takes a Script, and yields a finding for each fault. linter.py lists them."""

"""lint's rules. Each takes a JobScript, and yields a finding for each fault. linter.py lists them."""

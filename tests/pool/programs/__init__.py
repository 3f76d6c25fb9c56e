from pathlib import Path

PROGRAMS = sorted(path for path in Path(__file__).parent.glob("[a-z]*.py") if path.stem != "checking")

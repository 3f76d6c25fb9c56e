"""How a repeated measurement is reported."""

import statistics


def spread(values, form=".2f"):
    """The median, and the quartiles of many values or the extremes of a few."""
    low, *_, high = statistics.quantiles(values) if len(values) > 5 else (min(values), max(values))
    return f"{statistics.median(values):{form}} ({low:{form}} to {high:{form}})"

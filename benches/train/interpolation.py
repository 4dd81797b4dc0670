"""The cost of a run that ends at a given loss, from two finished runs."""

import math


def interpolate_cost(loss: float, long: tuple[float, float], short: tuple[float, float]) -> float:
    """Each run is its loss and its steps or seconds. The loss is taken as linear in the logarithm of that cost."""
    (long_loss, long_cost), (short_loss, short_cost) = long, short
    return long_cost * math.pow(short_cost / long_cost, (loss - long_loss) / (short_loss - long_loss))

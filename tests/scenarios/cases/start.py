"""Plain training, from equal and from different weights."""

from tests.scenarios.scenario import Scenario


class Baseline(Scenario, name="baseline"):
    """Nothing unusual except sizes that do not divide."""


class SeedPerRank(Scenario, name="seed_per_rank"):
    """Ranks initialise differently; rank 0's weights should win."""

    seed_per_rank = True

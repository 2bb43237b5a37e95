"""Where faults are planted follows from one seed.

SNAPSHOT_TEST_SEED is a number, or `random`. Each family meets every fault under one option, and the options take turns,
so that all families together try every pair. SNAPSHOT_TEST_EVERY_OPTION=1 tries every pair on every model.
"""

import os
import random

_GIVEN = os.environ.get("SNAPSHOT_TEST_SEED", "0")
SEED = random.SystemRandom().randrange(10**9) if _GIVEN == "random" else int(_GIVEN)
EVERY_OPTION = bool(os.environ.get("SNAPSHOT_TEST_EVERY_OPTION"))


class NoPlace(Exception):
    """This model has no place for the fault."""


class Dice(random.Random):
    def __new__(cls, *names):  # in Python 3.10, Random's own takes one argument at most
        return super().__new__(cls)

    def __init__(self, *names):
        super().__init__(" ".join(map(str, (SEED, *names))))

    def pick(self, places):
        places = list(places)
        if not places:
            raise NoPlace
        return self.choice(places)


def options_in_turn(options, fault, model, models):
    """The options for one of the `models` that have a place for the fault. With few, each takes several."""
    if EVERY_OPTION:
        return list(options)
    order = Dice(fault).sample(list(options), len(options))
    return order[models.index(model) % len(order) :: len(models)]

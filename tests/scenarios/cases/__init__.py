"""The scenarios, one module a topic. Defining a subclass of `Scenario` registers it."""

import importlib
import pkgutil

from tests.scenarios.scenario import SCENARIOS

__all__ = ["SCENARIOS"]

for topic in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{topic.name}")

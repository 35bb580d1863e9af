"""Python imports this in every process that has this folder on PYTHONPATH, which puts it on the simulated card."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[4]))  # It goes last, so that an installed Baton is the one that runs.
importlib.import_module("tests.support.simulated_card").activate()

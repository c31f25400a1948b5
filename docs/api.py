"""Write api.md from the docstrings of the public functions and of what they return."""

import inspect
from pathlib import Path

import sdeid
from sdeid.result.result import Result
from sdeid.sde.base import SDE

PAGE = Path(__file__).with_name("api.md")

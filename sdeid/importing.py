"""Import the user's own code, which only a command or a call may name, never a saved run."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sdeid.errors import SdeidError, described


def imported(name: Any, key: str) -> Callable[..., Any]:
    """The function or class `package.name`. The current folder is searched last."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found = pkgutil.resolve_name(str(name))
    except Exception as error:
        raise SdeidError(
            f"Cannot import {key} = '{name}': {described(error)}. Write it as package.name, and "
            "install the package, or put it in the current folder or on PYTHONPATH."
        ) from error
    if not callable(found):
        raise SdeidError(f"{key} = '{name}' cannot be called. Name a function or a class in it.")
    return found

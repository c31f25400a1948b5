"""Where the configuration's files lie, and the `${default:}` that they use."""

import dataclasses
import pkgutil
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, Node, OmegaConf

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; in a checkout it lies beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def _default(_parent_: DictConfig, _node_: Node) -> Any:
    """The default of this key's field in the dataclass that the `_target_` beside it names."""
    try:
        fields = dataclasses.fields(pkgutil.resolve_name(_parent_["_target_"]))
        field = next(field for field in fields if field.name == _node_._key())
    except (AttributeError, ImportError, StopIteration, TypeError, ValueError):
        return None  # `schema.component` then names the bad target or key
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


# On import, since a launcher's worker processes resolve the configuration too.
OmegaConf.register_new_resolver("default", _default, replace=True)

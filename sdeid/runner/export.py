"""A model's equations, as a system's file."""

from pathlib import Path

import yaml

from sdeid.models import printing
from sdeid.models.fitted import FittedSDE
from sdeid.saving import write_whole

SYSTEM_FILE = "conf/system/fitted.yaml"


def export_equations(model: FittedSDE, folder: Path) -> None:
    """Write the file if the whole model is symbolic."""
    if definition := printing.definition(model):
        (folder / SYSTEM_FILE).parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(
            definition, sort_keys=False, allow_unicode=True, width=10**6, default_flow_style=None
        )
        write_whole(folder / SYSTEM_FILE, text)

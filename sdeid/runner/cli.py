"""The `sdeid` command. Torch is imported only once a job starts, so that `--help` is quick."""

import os
import signal
import sys

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from sdeid.errors import SdeidError
from sdeid.runner import arguments
from sdeid.runner.folders import CONF, NoteSweepFolder, register_resolvers


def _job(config: DictConfig) -> float:
    from sdeid.runner.job import run_job

    try:
        return run_job(config)
    except SdeidError as error:  # only a lone job raises; leave before Hydra adds its own line
        sys.exit(f"Error: {error}")


def main() -> None:
    typed = sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a batch system's Ctrl-C
    try:
        _run(typed)
    except KeyboardInterrupt:
        resume = f" To resume, add hydra.sweep.dir={NoteSweepFolder.folder} to the same command."
        print("Interrupted." + resume * bool(NoteSweepFolder.folder), file=sys.stderr)
        sys.exit(130)
    except SdeidError as error:
        sys.exit(f"Error: {error}")
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        sys.exit(f"Error: {arguments.reword(error, typed)}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free disk space.")


def _run(typed: list[str]) -> None:
    sys.argv[1:] = arguments.prepare(typed)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, so that errors can be worded here
    register_resolvers()
    NoteSweepFolder.folder, failures = None, 0
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(_job)()
    finally:
        if NoteSweepFolder.folder:
            from sdeid.runner.sweep import summarise

            failures = summarise(NoteSweepFolder.folder)
    if failures:
        raise SdeidError(f"{failures} job(s) did not finish. summary.csv gives the reasons.")

"""The `sdeid` command. Torch is imported only once a job starts, so that `--help` is quick."""

import atexit
import contextlib
import functools
import gc
import io
import os
import re
import signal
import sys
from concurrent.futures import BrokenExecutor
from types import ModuleType

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from sdeid.errors import SdeidError
from sdeid.runner import arguments
from sdeid.runner.folders import CONF, ISOLATED, NoteFolders, register_resolvers

# Flags, such as those for a sweep or a folder of configurations, and the keys that name code.
FOREIGN_CODE = re.compile(r"^-|_target_|simulator|hydra[./](?!run\.dir)")


@functools.cache
def _job_module() -> ModuleType:
    """Imported late, so that --help is quick. The libraries' objects live until the exit, and the
    garbage collector would spend a fifth of a short run on walking through them."""
    gc.disable()
    from sdeid.runner import job

    gc.freeze()
    gc.enable()
    return job


def _job(config: DictConfig) -> float:
    try:
        return _job_module().run_job(config)
    except SdeidError as error:  # only a lone job raises; leave before Hydra adds its own line
        sys.exit(f"Error: {error}")


def command() -> None:
    """`main`, in a process of its own, which can skip the fifth of a second that Python takes to
    dismantle the libraries. It does not if a user's code, which may have files open, could run."""
    may_leave = False

    @atexit.register  # before the libraries' own handlers, so that it runs after them
    def leave_at_once() -> None:
        if may_leave:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    gc.set_threshold(50_000)  # a run makes many objects, and few cycles
    is_plain = not any(map(FOREIGN_CODE.search, sys.argv[1:]))
    main()
    may_leave = is_plain


def main() -> None:
    typed = sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a batch system's Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console's code page may lack θ or √
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(typed)
    except KeyboardInterrupt:
        print(f"Interrupted.{_how_to_resume()}", file=sys.stderr)
        sys.exit(130)
    except SdeidError as error:
        sys.exit(f"Error: {error}")
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        sys.exit(f"Error: {arguments.reword(error, typed)}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free disk space.")


def _how_to_resume() -> str:
    folder = NoteFolders.sweep
    return f" To resume, add hydra.sweep.dir={folder} to the same command." if folder else ""


def _run(typed: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, so that errors can be worded here
    register_resolvers()
    NoteFolders.sweep, NoteFolders.created, failures = None, None, 0
    try:
        try:
            _launch(typed)
        except BrokenExecutor:  # joblib gives up all jobs at the first worker that is killed
            print("A worker was killed. Going on with a process for each job.", file=sys.stderr)
            os.environ[ISOLATED] = "1"
            _launch([*typed, f"hydra.sweep.dir={NoteFolders.sweep}"])
    except RuntimeError as error:
        # Submitit is an optional extra, so its exception is known only by name.
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "UncompletedJobError":
            cause = "A worker was killed, perhaps for its memory or its time."
            raise SdeidError(cause + _how_to_resume()) from None
        raise
    finally:
        os.environ.pop(ISOLATED, None)
        if NoteFolders.created:
            with contextlib.suppress(OSError):
                NoteFolders.created.rmdir()  # succeeds only if a refusal left it empty
        if NoteFolders.sweep:
            from sdeid.runner.sweep import summarise

            failures = summarise(NoteFolders.sweep)
    if failures:
        raise SdeidError(f"{failures} job(s) did not finish. summary.csv gives the reasons.")


def _launch(typed: list[str]) -> None:
    sys.argv[1:] = arguments.prepare(typed)
    hydra.main(str(CONF), "config", version_base="1.3")(_job)()

"""The only part that knows Hydra: the command line, configuration, run folders and sweeps."""

defaults:
  - _self_
  - system: kubo
  - learner: gauss3
  - model: auto
  - optimizer: lm
  - sampler: uniform
  - design: own
  - optional experiment: null
  - preset: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mode: train # or evaluate, simulate
run: null # the folder of a saved run, for mode=evaluate and mode=simulate
seed: 0
device: cpu
plots: true
sweep_plots: ${plots} # the comparison plots that end a sweep
score: rmse # the metric that a job returns to Hydra's sweepers

# A null takes the system's own value, or else one chosen from the system.
simulation:
  method: null # euler, milstein, midpoint, rk4, rk4_levy or split
  step: null
evaluation:
  region: null # for eps_h0, eps_h1, ...: {name: [low, high]}
  start: null # of the predicted path
  duration: null
  cloud: null # {mean: [...], deviation: [...], times: [...]} plots the density at those times
  escape: null # {between: [low, high], over: {input: [low, high]}, paths: 0}
  density: null # {box: {state: [low, high]}, at: {input: [values]}, ...}

hydra:
  output_subdir: null
  job:
    name: sdeid
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${sdeid.suffix:}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${sdeid.suffix:}
    subdir: ${sdeid.job_name:}
  callbacks:
    sweep:
      _target_: sdeid.runner.folders.NoteSweepFolder
  help:
    template: |
      sdeid identifies stochastic differential equations from trajectories.

        sdeid system=kubo learner=gauss3              simulate, fit, evaluate, report
        sdeid system=pendulum preset=smoke            the same, in seconds
        sdeid -m learner=gauss2,gauss3 seed=0,1,2     a sweep, with a summary
        sdeid --config-dir my_conf system=my_system   a system of your own
        sdeid mode=evaluate run=outputs/<run>         a saved model, with no refit
        sdeid mode=simulate system=pendulum           write trajectories.csv

      Choose from each group with group=option:

      $APP_CONFIG_GROUPS
      Set any of these with key=value, such as system.parameters.sigma=0.3:

      $CONFIG

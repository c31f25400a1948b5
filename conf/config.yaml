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

mode: train # or evaluate, simulate, smooth, forecast, compare, suggest
run: null # the folder of a saved run, for mode=evaluate and mode=simulate; a list for mode=compare
seed: 0
device: cpu
plots: true
sweep_plots: ${plots} # the comparison plots that end a sweep
plot_formats: [] # beside PNG: pdf, svg
score: null # the metric for Hydra's sweepers: rmse, or else the held-out error or score

# Measurements of your own. A null is worked out from the data, or asked for.
data: null # a file, or a glob
dt: null # the time between rows; it overrides a time column
columns: {time: null, state: null, track: null, inputs: null, group: null, error: null} # by name, or 0-based number
layout: null # long, columns (a track per column), rows, or snapshots (unlinked samples)
sep: null # between cells: one character, tab or space
decimal: null # a point or a comma
skiprows: 0 # lines to pass over at the top of a file
timezone: null # of local times, such as Europe/Berlin
metres: false # true projects longitude and latitude to metres
angles: null # the states that are angles, in radians
hamiltonian: false # true if the states are momenta and then positions
forces: false # true if those momenta are also damped or driven
potential: false # true if the drift is the negative gradient of a potential
noises: null # how many noise Hamiltonians; 0 for data without noise
order: null # 2 for positions whose velocities were not recorded
exposure: null # the time that each value is a mean over; 0 for none
measurement_noise: null # its standard deviation; 0 for none
resolution: null # the grain that values were rounded to; false for none
clipping: null # false if values that pile up at a limit are true ones
period: null # of a forcing: a time, day, year or a list; false for none
trend: null # whether f or G drifts with the time
hidden: null # how many states were not recorded; 0 for none
regimes: null # how many regimes, or populations of tracks; 0 for no such thing
jumps: null # true or false
outliers: null # whether some measurement errors are far larger than the rest
volatility: null # whether a hidden state scales the noise
vary: null # the constants of a formula that differ between tracks, such as [k]
interacting: false # true if the tracks are particles that share a clock and feel each other
walls: null # as in a system's file; false for none
periodic: null # {state: period}; false for none
filled: null # false keeps rows that look interpolated or held
shared_motion: null # false keeps a random walk that all tracks share
conserved: null # false keeps a state that the others fix
horizon: null # for mode=forecast: how far ahead, in the units of the time
paths: 1000 # for mode=forecast
domain: null # for mode=suggest: {name: [low, high]}
starts: null # for mode=simulate: a CSV file of starting points, such as next_starts.csv

# Derived quantities, each with its 95% interval.
quantities: null # all, false, or some of [potential,barriers,stable_states,entropy_production,tipping_time]
source: null # with target, a passage time: "x < -1"
target: null
before: null # a time or a date, for the chance of tipping before it
at: null # the values at which inputs and the time are held: {D: 0.05, t: 100}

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
  time: null # at which the analyses freeze a system that depends on t
  long_time: null # the length of the long-time figures' runs; 0 for no such figures
  held_out: null # how many fresh starts a simulator's model is scored on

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
      _target_: sdeid.runner.folders.NoteFolders
  help:
    template: |
      sdeid identifies stochastic differential equations from trajectories.

        sdeid data=tracks.csv dt=0.01                 an equation from your measurements
        sdeid system=kubo learner=gauss3              simulate, fit, evaluate, report
        sdeid system=pendulum preset=smoke            the same, in seconds
        sdeid -m learner=gauss2,gauss3 seed=0,1,2     a sweep, with a summary
        sdeid --config-dir my_conf system=my_system   a system of your own
        sdeid mode=evaluate run=outputs/<run>         a saved model, with no refit
        sdeid mode=simulate system=pendulum           write trajectories.csv
        sdeid mode=forecast data=tracks.csv           the future of each track, with bands
        sdeid mode=compare run=[<run>,<other>]        rank fits of the same data
        sdeid mode=suggest data=tracks.csv            where to measure next

      Choose from each group with group=option:

      $APP_CONFIG_GROUPS
      Set any of these with key=value, such as system.parameters.sigma=0.3.
      To see the defaults filled in, run sdeid --cfg job.

      $CONFIG

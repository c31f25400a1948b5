# What is observed. A null takes what the learner asks for, or else the system's usual value.
paths: null # from each start
horizon: null
fractions: null # the observation times, as shares of the horizon
steps: null # or so many even steps
shared: false # true ignores what the learner asks for
perturbation: null # the deviation of a normal error in each start
noise: null # the deviation of a normal error in each recorded value
graded: null # more starts and shorter horizons where the system is fast; null is true if it is stiff
common_noise: null # pairs of starts share their noise; null is true if G cannot fix the noises

# @package _global_
# Tiny sizes, to check that a configuration runs. Its figures mean little.
preset: smoke
sampler:
  budget: ${oc.select:sampler.smoke.budget,100}
design:
  paths: 16
evaluation:
  duration: 2.0
  long_time: 0

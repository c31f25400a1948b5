# Uniform starts taken in rounds: the baseline to set beside an adaptive sampler.
defaults:
  - uniform
  - _self_

budget: 100
initial: 8
smoke: {budget: 16}

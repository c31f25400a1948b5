defaults:
  - uniform
  - _self_

_target_: sdeid.sampling.variance.Variance
budget: 100
smoke: {budget: 16}

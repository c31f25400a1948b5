defaults:
  - uniform
  - _self_

_target_: sdeid.sampling.rad.RAD
budget: 100
smoke: {budget: 16}

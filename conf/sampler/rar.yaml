defaults:
  - uniform
  - _self_

_target_: sdeid.sampling.rar.RAR
budget: 100
smoke: {budget: 16}

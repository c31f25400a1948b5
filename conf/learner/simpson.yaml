defaults:
  - gauss3
  - _self_

rule: simpson

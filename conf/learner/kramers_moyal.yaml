_target_: sdeid.learners.kramers_moyal.KramersMoyal
hamiltonian: ${default:} # true fits H0 and H1 where the system has them
lag: ${oc.select:learner.${preset}.lag,null} # null is a hundredth of the horizon
corrected: ${oc.select:learner.${preset}.corrected,${default:}}
paper:
  lag: 0.01
  corrected: false
  width: 32
  initialisation: torch
  epochs: 1000
  learning_rate: 0.001
  batch_size: 32 # not stated; 1000 full-batch steps would leave the networks untrained

# The learner's published loss, unweighted, under Adam.
_target_: sdeid.optim.adam.Adam
epochs: ${oc.select:learner.paper.epochs,${default:}}
learning_rate: ${oc.select:learner.paper.learning_rate,${default:}}
batch_size: ${oc.select:learner.paper.batch_size,null}
patience: ${oc.select:learner.paper.patience,null} # epochs on a plateau before the rate falls tenfold

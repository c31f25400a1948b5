# A learner's file may hold other values for a preset, under the preset's name.
_target_: sdeid.models.mlp.MLP
width: ${oc.select:learner.${preset}.width,32}
depth: ${oc.select:learner.${preset}.depth,1}
activation: ${oc.select:learner.${preset}.activation,tanh}
initialisation: ${oc.select:learner.${preset}.initialisation,scaled}

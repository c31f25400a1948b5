# A learner's file may hold other values for a preset, under the preset's name.
_target_: sdeid.models.mlp.MLP
width: ${oc.select:learner.${preset}.width,${default:}}
depth: ${oc.select:learner.${preset}.depth,${default:}}
activation: ${oc.select:learner.${preset}.activation,${default:}}
initialisation: ${oc.select:learner.${preset}.initialisation,${default:}}

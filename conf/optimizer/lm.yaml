# Weighted, penalised moment equations, solved by Levenberg-Marquardt.
_target_: sdeid.optim.levenberg_marquardt.LevenbergMarquardt
iterations: 30 # at most, between two updates of the penalty
tolerance: 0.2 # a decrease of chi^2 / 2 too small to go on for

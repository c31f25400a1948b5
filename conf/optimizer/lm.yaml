# Weighted, penalised moment equations, solved by Levenberg-Marquardt.
_target_: sdeid.optim.levenberg_marquardt.LevenbergMarquardt
iterations: ${default:} # at most, between two updates of the penalty
tolerance: ${default:} # a decrease of chi^2 / 2 too small to go on for

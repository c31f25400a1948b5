"""Learners: trajectories and declared structure in, a fitted SDE out.

Each published method has one file. It states its moment equations for `matching`, which solves them
to second order, and its published loss for `descent`, which runs Adam on it.
"""

"""Trajectories, the designs by which they are observed, and their files."""

"""Families of functions with parameters, the SDEs made of them, and their files."""

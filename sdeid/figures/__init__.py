"""Figures of one model, beside its recording if it has one."""

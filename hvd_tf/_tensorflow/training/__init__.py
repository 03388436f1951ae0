"""Optimizers, tapes and variables."""

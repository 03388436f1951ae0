"""Starts real jobs for the tests."""

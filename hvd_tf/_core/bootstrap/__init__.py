"""Forming a job and its process sets, and ending it."""

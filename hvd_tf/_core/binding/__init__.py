"""Calling the engine through ctypes."""

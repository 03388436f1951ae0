"""The driver of an elastic job, for hvdrun and for Ray."""

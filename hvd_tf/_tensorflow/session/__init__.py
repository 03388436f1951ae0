"""Sessions, Supervisor and Estimator."""

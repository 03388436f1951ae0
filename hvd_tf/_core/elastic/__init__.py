"""What a worker of an elastic job runs, whatever its framework."""

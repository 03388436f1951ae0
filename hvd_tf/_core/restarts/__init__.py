"""What a worker runs under ``hvdrun --max-restarts``, whatever its framework."""

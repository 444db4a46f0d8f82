"""What runs in a worker process: inputs, the clock, memory meters and verification."""

"""What was asked: options and suites into cases. Nothing here starts a process."""

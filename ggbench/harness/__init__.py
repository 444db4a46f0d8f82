"""Runs cases in worker processes, times them and checks their results."""

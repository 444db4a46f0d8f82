"""Judging a change to ggml: its sources, its two builds, their checks and their race."""

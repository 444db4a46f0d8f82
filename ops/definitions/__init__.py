"""The ops: one module for each family."""

"""The parent's side of a measurement: rounds, turns and the record."""

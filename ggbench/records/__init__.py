"""Run records: their format, their store, and the statistics over them."""

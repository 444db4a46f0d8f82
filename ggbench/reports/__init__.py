"""Renders records. Nothing here prints."""

"""Run a scheduled batch."""

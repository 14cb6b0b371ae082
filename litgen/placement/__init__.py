"""Which device holds what, and putting it there."""

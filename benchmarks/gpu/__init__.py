"""Check the GPU path on the cards of this machine and time it, offline and on random weights."""

"""Named tensors from each file format."""

"""Requests in, tokens out: the scheduler, the KV cache's bookkeeping and draft proposers. It holds no tensors."""

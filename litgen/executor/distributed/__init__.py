"""Stages in other processes, on `torch.distributed`."""

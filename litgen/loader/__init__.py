"""From a checkpoint's name to weights on their devices."""

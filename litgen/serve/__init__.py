"""An OpenAI-compatible server on the same engine."""

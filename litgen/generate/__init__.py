"""The ways in: `sequential()`, `LLM` and batch jobs."""

"""A file of prompts to a file of completions, resumable after any stop."""

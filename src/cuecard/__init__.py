"""Run LLM agents on a system prompt that you can see, test and keep cached."""

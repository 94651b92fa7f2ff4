"""A transformers model held against its stack, and against `generate`. Start at audit.py."""

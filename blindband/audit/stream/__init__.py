"""A function that keeps a cache or a state. Start at audit.py."""

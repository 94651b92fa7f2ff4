"""The two commands: flags in; text, JSON and plots out."""

"""Runs from start to deletion: identity, destination, result, status and retention."""

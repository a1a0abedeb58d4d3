"""Signals that Convoy sends through Scrapy's signal manager."""

run_finished = object()
"""The run is over and its items are delivered. Sent on one worker, with `spider` and `run`."""

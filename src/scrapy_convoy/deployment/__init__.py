"""Deployed code: packing and signing a project, its versions, and installing one on a node."""

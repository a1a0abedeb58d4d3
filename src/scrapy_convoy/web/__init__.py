"""The console, the JSON API and /metrics. The logic is in `runs`, `jobs` and `node`."""

"""What `convoy serve` runs: a node fires schedules, runs launches and sends alerts."""

"""Device-hours for a period, from the series that the user's Prometheus has kept."""

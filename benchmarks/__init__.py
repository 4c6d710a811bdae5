"""Speed and memory, measured rather than tested. `scripts/bench` runs them."""

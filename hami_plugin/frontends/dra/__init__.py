"""The front end for Dynamic Resource Allocation: slices out, claims in."""

"""Takes a faulty device from its fault back into service, as far as the operator allows."""

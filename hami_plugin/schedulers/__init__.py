"""The annotation keys, encodings, handshake and lock of each scheduler."""

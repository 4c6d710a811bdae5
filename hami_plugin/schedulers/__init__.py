"""The scheduler seam. A dialect holds the annotation keys, encodings, handshake and lock of one scheduler."""

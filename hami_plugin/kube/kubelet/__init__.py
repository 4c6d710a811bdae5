"""Everything that talks to the kubelet, or reads its files."""

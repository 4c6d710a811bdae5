"""The node core: it owns the inventory, runs the vendors and keeps the ledger. It knows no kubelet protocol."""

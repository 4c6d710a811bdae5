"""Use per container: joined to the ledger, and shown as metrics and as JSON."""

"""Networks, as Flax modules, and the import of their weights."""

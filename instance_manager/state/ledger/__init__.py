"""The ledger: who held GPUs when, and when launched machines ran."""

"""The tamper-evident log: Merkle trees, seals, proofs, verification, evidence files and backups."""

"""The rules for batches, the validator's shared logic, the probe and the audit."""

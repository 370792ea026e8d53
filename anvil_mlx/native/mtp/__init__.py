"""Multi-token prediction (MTP) heads: small models that draft from the target's hidden state."""

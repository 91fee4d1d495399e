"""The coordinator role: membership, the step budget, scores, and when to stop."""

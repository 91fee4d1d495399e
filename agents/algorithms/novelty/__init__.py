"""R2D2 with a bonus for novelty, and the counts behind that bonus."""

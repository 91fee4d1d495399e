"""Acting: exploration, the builders of transitions and sequences, and evaluation."""

"""What keeps the process of a role in hand."""

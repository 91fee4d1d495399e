"""Any environment behind one batched interface."""

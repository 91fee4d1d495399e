"""Types that every role shares. Needs NumPy alone."""

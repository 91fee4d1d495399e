"""`qtroupe report`: curves of runs, their figures, and the page that shows them."""

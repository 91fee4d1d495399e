"""The pool: environments in worker processes that share memory with their owner."""

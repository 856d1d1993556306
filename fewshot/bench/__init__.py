"""The systems and tasks that `dape bench` gets from this package."""

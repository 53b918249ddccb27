"""What scripts/train_demo.py needs to make the built-in demo model from a seed."""

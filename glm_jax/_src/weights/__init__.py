"""What the weights are, where they come from, and how a rank stores them."""

"""The router, the experts, and the open top-k sum that they leave."""

"""Exchanges between ranks, through peer memory."""

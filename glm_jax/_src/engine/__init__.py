"""The host side of serving: requests, pages, the scheduler and the thread that drives the ranks."""

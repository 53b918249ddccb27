"""Helpers of check_agents.py."""

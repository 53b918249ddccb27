"""What every other part shares: errors, settings, the step plan and logging."""

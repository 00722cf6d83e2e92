"""Differentiates a kernel that was raised to formulas. Its gradients are formulas too, and get their own schedules."""

"""Checks that the runtime survives damaged files, driver faults, threads and long runs."""

"""What every CT method builds on: its interface, records, networks, estimators and report."""

"""From slides to a report."""

"""What leaves the lab: exports of patches, models and generators."""

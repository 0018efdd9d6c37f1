"""What slides and CT share: labels, folds, the leak guard, backbones, results, publishing and pages."""

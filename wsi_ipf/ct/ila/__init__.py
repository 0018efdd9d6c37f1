"""The probability of interstitial lung abnormality, by slice and by scan."""

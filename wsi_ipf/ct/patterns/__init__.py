"""Eight patterns of early interstitial change, from an ensemble of networks."""

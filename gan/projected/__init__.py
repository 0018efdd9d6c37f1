"""A projected (Sauer et al. 2021), instance-conditioned (Casanova et al. 2021) GAN.

The critic scores the features of a frozen ImageNet network. Each real patch has a short code, its instance features,
which the generator must match, so that it cannot leave part of the cohort out.
"""

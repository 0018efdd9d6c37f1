"""A projected (Sauer et al. 2021), instance-conditioned (Casanova et al. 2021) GAN.

The critic looks through a frozen ImageNet network. Each real patch has a short code, which the generator must match,
so that it cannot leave part of the cohort out.
"""

"""`python -m wsi_ipf` runs the command line."""

from wsi_ipf.cli import main

main()

from wsi_ipf.cli import main

main()

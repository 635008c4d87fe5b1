from glassrt.cli import main

main()

from ggbench.cli.main import main

main()

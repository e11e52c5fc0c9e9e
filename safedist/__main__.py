from safedist._cli.commands import main

main()

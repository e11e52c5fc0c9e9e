from safedist._cli import main

main()

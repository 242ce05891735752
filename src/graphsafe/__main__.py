from graphsafe.cli import main

main()

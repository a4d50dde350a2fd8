from dubio.cli import main

main()

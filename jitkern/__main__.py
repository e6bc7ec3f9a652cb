from jitkern.cli import main

main()

from flowlane_cli import main

main()

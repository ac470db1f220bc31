from crosslane.cli import main

main()

from needlefish.cli import main

main()

from mechx.cli import main

main()

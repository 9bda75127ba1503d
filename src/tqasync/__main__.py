from tqasync.cli import main

main()

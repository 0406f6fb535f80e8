from mechtask.cli.main import main

main()
